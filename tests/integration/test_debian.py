"""Locked Debian packages, with Debian's real index and real engines."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import msgspec

from envbuild.indexes.debian.mirrors import find_debian_mirror, make_mirror_client
from envbuild.indexes.debian.package_lists import find_package_lists
from envbuild.indexes.settings import Sources
from envbuild.locking.debian.available import AvailablePackages
from envbuild.locking.debian.relations import Relation
from envbuild.locking.debian.solver import solve_debian_packages
from envbuild.model.debian_file import DebianFile
from tests.support import daemons
from tests.support.marks import large
from tests.support.registries import serving
from tests.support.user import new_user, statuses, with_podman

POPULAR = (
    "build-essential cmake curl default-jre-headless espeak-ng ffmpeg fonts-dejavu gdb gfortran "
    "git git-lfs graphviz imagemagick libboost-all-dev libegl1 libgl1 libglib2.0-0 libgtk-3-0 "
    "libhdf5-dev libopencv-dev libopenmpi-dev libosmesa6-dev libsndfile1 libz-dev nodejs "
    "openssh-server poppler-utils postgresql r-base sox tesseract-ocr texlive-latex-extra vim xvfb"
)


@contextmanager
def changed_mirror(lacks):
    """This machine's mirror without the paths that match, and a snapshot archive that has them."""
    mirror = find_debian_mirror(Sources.discover())
    roots = {"debian": mirror.main, "debian-security": mirror.security}

    def answer(request):
        old = re.fullmatch(r"/old/([\w-]+)/[0-9]{8}T[0-9]{6}Z/(.*)", request.path)
        archive, path = old.groups() if old else request.path[1:].split("/", 1)
        if not old and re.search(lacks, request.path):
            return 404, {}, b""
        return 302, {"Location": f"{roots[archive]}/{path}"}, b""

    with serving(answer) as host:
        yield f"http://{host}"


def installed(user, image):
    command = ("dpkg-query", "--show", "--showformat=${Package} ${Version}\n")
    return dict(map(str.split, user("run", image, "--", *command).stdout.splitlines()))


def locked(path):
    return {each["name"]: each["version"] for each in json.loads(path.read_text())["apt"]}


def test_an_image_has_the_locked_packages_and_no_others(docker, small, tmp_path):
    docker("render", *small, "--apt", "tree", "-o", tmp_path)
    certificate = docker.json("make", "--lock", tmp_path / "envbuild.lock", *small[2:4])
    assert statuses(certificate)["lock"] == "passed"
    assert installed(docker, certificate["image"]["ref"]) == locked(tmp_path / "envbuild.lock")


@large
def test_the_choice_of_packages_is_apts(tmp_path, monkeypatch):
    daemons.need(shutil.which("apt-get"), "apt")
    monkeypatch.setenv("ENVBUILD_HOME", str(tmp_path / "home"))
    mirror = find_debian_mirror(Sources.discover())
    http = make_mirror_client(mirror, Sources.discover())
    texts = [(each.read(http), each.snapshot) for each in find_package_lists(mirror, "amd64", http)]
    available = AvailablePackages(texts, "amd64")
    system = [Relation(name) for name in ("usr-is-merged", "apt", *available.list_required())]
    base = solve_debian_packages({"base": system}, available, {})

    for folder in ("etc/apt", "var/lib/apt/lists/partial", "var/lib/dpkg", "var/cache/apt"):
        (tmp_path / folder).mkdir(parents=True)
    status = "".join(f"{each.paragraph}\nStatus: install ok installed\n\n" for each in base)
    (tmp_path / "var/lib/dpkg/status").write_text(status)
    (tmp_path / "Packages").write_text("\n".join(text for text, _ in texts))
    (tmp_path / "etc/apt/sources.list").write_text(f"deb [trusted=yes] file:{tmp_path} ./\n")
    (tmp_path / "apt.conf").write_text(f'Dir "{tmp_path}"; APT::Sandbox::User "root";')

    def apt(*arguments):
        env = os.environ | {"APT_CONFIG": str(tmp_path / "apt.conf")}
        return subprocess.check_output(["apt-get", *arguments], env=env, text=True)

    apt("update")
    differences = {}
    for name in POPULAR.split():
        plan = apt("install", "--simulate", "--no-install-recommends", name)
        theirs = set(re.findall(r"(?m)^Inst (\S+) \((\S+)", plan))
        solution = solve_debian_packages(
            {"base": system, "requested": [Relation(name)]}, available, {}
        )
        ours = {(each.name, each.version) for each in solution.keys() - base.keys()}
        if ours != theirs:
            differences[name] = (ours - theirs, theirs - ours)
    assert differences == {}

    # Whatever Debian publishes fits in a lock.
    for name in available.names:
        for package in available.list_versions(name):
            msgspec.convert(msgspec.to_builtins(package.to_lock_entry("base")), DebianFile)


@large
def test_older_packages_replace_those_of_the_base_and_come_from_a_snapshot(docker, small, tmp_path):
    """The context is built without envbuild, on a base with later security updates."""
    with changed_mirror("^/debian-security/") as url:
        outdated = docker.with_env(ENVBUILD_APT_MIRROR=f"{url}/debian")
        outdated("render", *small, "--apt", "tree", "--upgrade", "-o", tmp_path / "context")
    versions = locked(tmp_path / "context/envbuild.lock")
    base = docker("base").stdout.strip()
    assert installed(docker, base).items() - versions.items(), "Debian has no security updates"

    def build(*settings, code):
        lines = [f"APT_MIRROR={url}/debian", f"APT_SECURITY_MIRROR={url}/debian-security"]
        lines += [f"UV_INDEX={small[3]}", *settings]
        (tmp_path / "sources").write_text("".join(f"{line}\n" for line in lines))
        printed = docker("render", "--lock", tmp_path / "context/envbuild.lock", "-o", "again")
        command = printed.stdout.splitlines()[-1]
        command = re.sub(r"id=sources,src=\S+", f"id=sources,src={tmp_path}/sources", command)
        command = re.sub(r"BASE=\S+", f"BASE={base}", command)
        return command, docker.run("sh", "-c", command, code=code)

    with changed_mirror("/tree_") as url:
        _, failed = build(code=1)
        assert "no longer has tree" in failed.stderr
        assert "lock --upgrade" in failed.stderr
        command, _ = build(f"APT_SNAPSHOT={url}/old", code=0)
    tag = re.search(r" -t (\S+)", command)[1]
    assert installed(docker, tag) == versions
    docker.engine("rmi", tag)


@large
def test_an_empty_home_gives_the_same_id_after_the_mirror_has_dropped_files(embedded, tmp_path):
    embedded("render", "--python", "3.12", "six", "--apt", "git", "-o", tmp_path)
    make = ("make", "--lock", tmp_path / "envbuild.lock")
    first = embedded.json(*make)["image"]
    folder = Path(tempfile.mkdtemp(prefix="eb-", dir="/tmp"))
    with changed_mirror("/(git|tzdata|libc6-dev)_") as url:
        later = new_user(folder, "embedded", ENVBUILD_APT_MIRROR=f"{url}/debian", TZ="Asia/Tokyo")
        error = later.json(*make, code=3)["error"]
        assert "tzdata" in error["message"]
        assert "lock --upgrade" in error["hint"]
        second = later.with_env(ENVBUILD_APT_SNAPSHOT=f"{url}/old").json(*make)["image"]
    with_podman(later).engine("rmi", "--all", "--force")
    shutil.rmtree(folder, ignore_errors=True)
    embedded("prune", first["ref"])
    assert first == second
