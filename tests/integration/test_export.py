"""``export``, and ``run`` and ``verify`` on the ``.sif`` that it writes."""

import hashlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest

from scripts import certificate_schema
from tests.support import gpu
from tests.support.marks import embedded_is_large, large
from tests.support.sbom import packages_in
from tests.support.user import failures, statuses


def sha256(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@pytest.fixture
def tiny(user, tmp_path):
    """An image of one file, called tiny and tiny:other."""
    with tarfile.open(tmp_path / "files.tar", "w") as archive:
        archive.add(__file__, "etc/mark")
    script = "import sys; from envbuild import find_engine; "
    script += "find_engine().import_filesystem(sys.argv[1], 'localhost/tiny:1')"
    user.run(sys.executable, "-c", script, tmp_path / "files.tar")
    for name in ("tiny", "tiny:other"):
        user.engine("tag", "localhost/tiny:1", name)
    user.engine("rmi", "localhost/tiny:1")
    yield "tiny"
    user.engine("rmi", "tiny", "tiny:other", code=None)


def test_a_tar_file_loads_under_the_name_given_and_no_other(user, tiny, tmp_path):
    path = tmp_path / "new:er,ro/a: b.TAR"
    result = user.json("export", tiny, "-o", path)
    facts = {"path": str(path), "format": "tar", "size": path.stat().st_size}
    assert result["files"] == [facts | {"sha256": sha256(path)}]
    assert list(path.parent.iterdir()) == [path]
    with tarfile.open(path) as archive:
        [entry] = json.load(archive.extractfile("manifest.json"))
    assert entry["RepoTags"] == [result["image"]["ref"]] == ["tiny:latest"]
    user.engine("rmi", "tiny", "tiny:other")
    script = "import sys; from envbuild import find_engine; find_engine().load(sys.argv[1])"
    user.run(sys.executable, "-c", script, path.rename(tmp_path / "plain.tar"))
    assert result["image"]["id"][7:] in user.engine("image", "inspect", "--format={{.Id}}", "tiny")


@embedded_is_large
def test_an_export_replaces_only_an_unedited_export(user, tiny, tmp_path):
    path = tmp_path / "tiny.tar"
    user("export", tiny, "-o", path)
    user("export", "tiny:other", "-o", path)
    with tarfile.open(path, "a") as archive:
        archive.add(__file__, "mine")
    edited = sha256(path)
    user("export", tiny, "-o", path, code=2)
    assert sha256(path) == edited


@embedded_is_large
def test_a_refused_sbom_leaves_the_old_files(user, tiny, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "old.tar").write_text("old")
    flags = ("-o", folder / "old.tar", "--sbom", folder / "bom.json", "--force")
    assert "holds no lock" in user.json("export", tiny, *flags, code=2)["error"]["message"]
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"old.tar": "old"}


@large
def test_each_engine_loads_the_others_file(docker, embedded, small, tmp_path):
    for sender, recipient in ((docker, embedded), (embedded, docker)):
        name = f"sent:{sender.env['ENVBUILD_ENGINE']}"
        made = sender.json("make", *small, "--tag", name)["image"]
        archive = tmp_path / f"{sender.env['ENVBUILD_ENGINE']}.tar"
        sender("export", name, "-o", archive)
        script = "import sys; from envbuild import find_engine; find_engine().load(sys.argv[1])"
        recipient.run(sys.executable, "-c", script, archive)
        found = recipient.json("verify", name)
        assert (found["level"], found["image"]) == ("built", made)
        sender.engine("rmi", name)
        recipient.engine("rmi", name)


@pytest.fixture(scope="module")
def exported(embedded, small):
    """A folder that all can read, with the small image as small.sif and its SBOM."""
    folder = Path(tempfile.mkdtemp(prefix="eb-", dir="/tmp"))
    folder.chmod(0o755)
    ref = embedded.json("make", *small)["image"]["ref"]
    # gzip, the default, takes most of a minute.
    quick = embedded.with_env(APPTAINER_MKSQUASHFS_ARGS="-comp lz4")
    quick("export", ref, "-o", folder / "small.sif", "--sbom", folder / "small.cdx.json")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def cluster(embedded, exported, tmp_path):
    """A user for whom looking for an engine is an error, and whose Python settings would leak."""
    (tmp_path / "leak").mkdir()
    (tmp_path / "leak/ebtest_greeting.py").write_text("raise ImportError('leaked')")
    (tmp_path / "small.sif").symlink_to(exported / "small.sif")
    leaks = dict.fromkeys(("PYTHONPATH", "APPTAINERENV_PYTHONPATH"), str(tmp_path / "leak"))
    leaks["PYTHONPATH"] += os.pathsep + embedded.env.get("PYTHONPATH", "")
    user = embedded.with_env(ENVBUILD_ENGINE="none", APPTAINER_BIND=str(tmp_path), **leaks)
    return replace(user, folder=tmp_path)


@large
def test_the_sbom_lists_what_the_image_holds(embedded, cluster, exported):
    found = packages_in((exported / "small.cdx.json").read_text())
    listing = "dpkg-query -W -f '${Package} ${Version}\\n'; echo; ls /opt/env/conda-meta"
    debian, conda = cluster("run", "small.sif", "--", "sh", "-c", listing).stdout.split("\n\n")
    assert {f"{p.name} {p.version}" for p in found if p.type == "deb"} == set(debian.split("\n"))
    records = {
        f"{p.name}-{p.version}-{p.qualifiers['build']}.json" for p in found if p.type == "conda"
    }
    assert records == set(conda.split()) - {"history"}
    assert ("pypi", "ebtest-words", "2.0") in {(p.type, p.name, p.version) for p in found}


@large
def test_a_sif_verifies_by_its_lock(embedded, cluster, exported):
    certificate = cluster.json("verify", "small.sif")
    jsonschema.validate(certificate, json.loads(certificate_schema.PATH.read_text()))
    assert statuses(certificate) == {"lock": "passed", "import ebtest-greeting": "passed"}
    assert certificate["image"]["id"] == f"sha256:{sha256(exported / 'small.sif')}"
    assert certificate["host"]["engine"].startswith(("apptainer 1.", "singularity"))
    assert cluster.json("verify", "small.sif")["reused"]


@large
def test_without_a_lock_its_python_is_sought(embedded, cluster):
    certificate = cluster.json("verify", "small.sif", "--ignore-lock", code=1)
    assert (certificate["python"], *failures(certificate)) == ("/opt/env/bin/python", "frameworks")


@large
def test_a_command_gets_what_it_is_given_and_no_more(embedded, cluster, tmp_path):
    (data := tmp_path / 'a,"b').mkdir()
    (data / "file").write_text("mounted")
    script = (
        'echo "$A" "$B" "[$PYTHONPATH]" "$1" $(cat /in/file); touch /in/new; '
        f"ls {tmp_path}; echo kept > ~/note; echo made > result; exit 42"
    )
    flags = ("-e", "A=$(id), x", "-e", "B", "-v", f"./{data.name}:/in:ro", "-p", "8888:8888")
    command = ("sh", "-c", script, "sh", "$(id)")
    result = cluster.with_env(B="b")("run", *flags, "small.sif", "--", *command, code=42)
    assert result.stdout == "$(id), x b [] $(id) mounted\n"
    assert os.listdir(data) == ["file"]
    assert (tmp_path / "result").read_text() == "made\n"
    assert (Path(cluster.env["ENVBUILD_HOME"]) / "data/home/note").read_text() == "kept\n"


@large
def test_one_on_path_is_used_and_none_is_installed(embedded, cluster, tmp_path):
    own = Path(cluster.env["ENVBUILD_HOME"]) / "data/tools/apptainer/bin"
    path = f"{own}{os.pathsep}{cluster.env['PATH']}"
    user = cluster.with_env(PATH=path, HOME=str(tmp_path), ENVBUILD_HOME=str(tmp_path / "new"))
    assert user("run", "small.sif", "--", "pwd").stdout == "/work\n"
    assert not list(tmp_path.glob("new/data/tools/*"))


@large
def test_envbuilds_home_may_have_any_path(embedded, cluster, tmp_path):
    # Apptainer cannot run from there, and is found in the default data folder.
    (tmp_path / "share").mkdir()
    (tmp_path / "share/envbuild").symlink_to(Path(cluster.env["ENVBUILD_HOME"], "data"))
    odd = tmp_path / 'a,ro:b "c\nd'
    user = cluster.with_env(XDG_DATA_HOME=str(tmp_path / "share"), ENVBUILD_HOME=str(odd))
    user("run", "small.sif", "--", "sh", "-c", "echo kept > ~/note")
    assert (odd / "data/home/note").read_text() == "kept\n"


@large
def test_ending_envbuild_ends_the_command(embedded, cluster):
    with cluster.start("run", "small.sif", "--", "sh", "-c", "echo up; sleep 600") as process:
        assert process.stdout.readline() == "up\n"
        process.terminate()
        # The pipe closes only when nothing of the container is left.
        process.communicate(timeout=60)
    assert process.returncode == 130


@large
def test_the_driver_comes_through_nv(embedded, cluster, tmp_path, no_gpu):
    assert "no NVIDIA GPU" in cluster("run", "--gpus=all", "small.sif", code=3).stderr
    machine = gpu.fake_machine(tmp_path / "machine")
    user = cluster.with_env(PATH=f"{machine / 'usr/bin'}{os.pathsep}{cluster.env['PATH']}")
    assert "no libcuda" in user("run", "--gpus=all", "small.sif", code=3).stderr
    (ldconfig := machine / "usr/bin/ldconfig").write_text(
        f"#!/bin/sh\necho 'libcuda.so.1 (libc6,x86-64) => {machine}/usr/lib64/libcuda.so.1'"
    )
    ldconfig.chmod(0o755)
    gpu.compile_look(tmp_path / "look")

    def look(gpus, *arguments):
        return user("run", f"--gpus={gpus}", "small.sif", "--", "./look", *arguments).stdout

    # The stand-in's device nodes are not in /dev, so it loads and finds none.
    assert (look("all"), look("none")) == ("error 999\n", "no libcuda\n")
    assert look("device=2,0", "CUDA_VISIBLE_DEVICES") == "2,0\n"


@large
def test_a_user_who_is_not_root_needs_nothing_more(embedded, exported):
    python = shutil.which(f"python3.{sys.version_info.minor}", path=os.defpath)
    if os.geteuid() != 0 or not python:
        pytest.skip("it takes root, and this Python in /usr/bin, to act as another user")
    (own := exported / "nobody").mkdir()
    os.chown(own, 65534, 65534)
    program = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", python, "-menvbuild")
    paths = os.pathsep.join(path for path in sys.path if "site-packages" in path)
    user = replace(embedded, folder=own, program=program).with_env(
        HOME=str(own),
        ENVBUILD_HOME=str(own),
        PYTHONPATH=f"{Path(__file__).parents[2]}{os.pathsep}{paths}",
    )
    assert user.json("verify", "../small.sif")["level"] == "built"
    assert user("run", "../small.sif", "--", "id", "-u").stdout == "65534\n"
    assert os.listdir(own / "data/tools") == ["apptainer"]
