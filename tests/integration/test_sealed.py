"""Building a stranger's lock, on real engines."""

import json
import os
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from msgspec import structs

from envbuild.engines.discovery import find_engine
from envbuild.image.build_image import build
from envbuild.image.inventory import STAGE_REPOSITORY
from envbuild.image.render_context import render
from envbuild.image.untrusted_build import build_untrusted
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.settings import Sources
from envbuild.locking.debian.debian_lock import add_debian_packages
from envbuild.matrix.tables import load_matrix
from envbuild.model.lock import LockedFile, read_lock
from envbuild.util.progress import Progress
from tests.support.contents import contents, differences
from tests.support.marks import embedded_is_large, large
from tests.support.spy import notes, write_spy
from tests.support.wheels import Index

PROXY_PASSWORD = "proxy-horse-battery"


class Steps(Progress):
    def __init__(self):
        self.titles = []

    def step(self, title):
        self.titles.append(title)


@contextmanager
def connected(user, index):
    """The user's engine and sources, in this process."""
    with mock.patch.dict(os.environ, user.env, clear=True), find_engine(None) as engine:
        yield engine, Sources.discover(extra_index_urls=[index.url])


@pytest.fixture
def lock(user, small, tmp_path):
    user("render", *small, "-o", tmp_path / "small")
    return read_lock(tmp_path / "small/envbuild.lock")


@pytest.fixture
def proxied(user, image, index, tmp_path):
    """Podman passes on this variable, and Docker that setting. No download uses FTP."""
    proxy = f"http://me:{PROXY_PASSWORD}@127.0.0.1:9"
    with connected(user, index) as (engine, sources):
        # Where envbuild has to bring buildx, these settings find it.
        own = engine.prepare_builder(sources, Progress())[0].get("DOCKER_CONFIG")
    known = json.loads(Path(own, "config.json").read_text()) if own else {}
    (tmp_path / "docker").mkdir()
    settings = known | {"proxies": {"default": {"ftpProxy": proxy}}}
    (tmp_path / "docker/config.json").write_text(json.dumps(settings))
    return user.with_env(ftp_proxy=proxy, DOCKER_CONFIG=str(tmp_path / "docker"))


def plus(lock, path, layer, **more):
    name, version = path.name.split("-")[:2]
    wheel = LockedFile(
        name.replace("_", "-"), version, path.name, sha256_of(path), 1, layer, **more
    )
    return structs.replace(lock, wheels=(*lock.wheels, wheel))


def loot(seen, index):
    """What the spy got in the step after its own."""
    later = [note for note in seen if "spy" not in note["step"]]
    assert later, "the spy never ran"
    found = {
        "secrets": any(note["secrets"] for note in later),
        "index password": any(index.password in note["words"] for note in seen),
        "proxy password": any(PROXY_PASSWORD in note["words"] for note in seen),
        "index": any(note["index"] for note in seen),
    }
    return {name for name, got in found.items() if got}


@embedded_is_large
def test_a_planted_wheel_gets_nothing_in_any_build(proxied, lock, index, tmp_path):
    passwords = [index.password, PROXY_PASSWORD]
    spy = write_spy(tmp_path / "enclosed", "ebtest-spy", index.server_port, passwords)
    planted = structs.replace(plus(lock, spy, "framework"), apt_requested=("tree",))
    with connected(proxied, index) as (engine, sources):
        without_tree = structs.replace(planted, apt_requested=())
        planted = add_debian_packages(planted, sources, lock)
        (tmp_path / "strangers.lock").write_bytes(planted.dumps())
        sources = replace(sources, find_links=(spy.parent.as_uri(),))
        sealed = build_untrusted(without_tree, engine, sources, matrix=load_matrix())
        flags = ("--find-links", spy.parent, "--extra-index-url", index.url)
        made = proxied.json("make", "--lock", tmp_path / "strangers.lock", *flags)
        ordinary = build_untrusted(planted, engine, sources, matrix=load_matrix())
        assert ordinary.id == made["image"]["id"] != sealed.id
    assert loot(notes(proxied, sealed.ref), index) == set()
    seen = notes(proxied, ordinary.ref)
    with_apt = [note for note in seen if "apt.sh" in note["step"]]
    # That step keeps its network.
    assert loot(with_apt, index) <= {"index"}
    assert loot([note for note in seen if note not in with_apt], index) == set()
    # On Podman that would make the ordinary image's id depend on what was built before.
    assert STAGE_REPOSITORY not in proxied.engine("image", "inspect", ordinary.ref)
    proxied("prune", sealed.ref, ordinary.ref)


@large
def test_a_sealed_image_verifies_and_its_neighbour_builds_one_layer(user, image, lock, index):
    old, new = (plus(lock, index.add("ebtest-bisected", v), "packages") for v in ("1.0", "2.0"))
    with connected(user, index) as (engine, sources):
        first = build_untrusted(old, engine, sources, matrix=load_matrix())
        second = build_untrusted(new, engine, sources, steps := Steps(), matrix=load_matrix())
        asked = len(index.requests)
        assert (
            build_untrusted(new, engine, sources, again := Steps(), matrix=load_matrix()) == second
        )
    assert (again.titles, len(index.requests)) == ([], asked)
    assert [title for title in steps.titles if "Building" in title] == ["Building: Your packages"]
    certificate = user.json("verify", second.ref)
    assert (certificate["status"], certificate["level"]) == ("passed", "built")
    assert user.python(second.ref, "import ebtest_bisected as m; print(m.__version__)") == "2.0"
    assert len(user.json("prune", first.ref, second.ref)["removed"]) == 2


@large
def test_a_sealed_image_has_the_files_of_the_ordinary_one(user, index, tmp_path):
    with Index(tmp_path / "elsewhere") as elsewhere:
        url = f"{elsewhere.url}/ebtest-far/{elsewhere.add('ebtest-far', '1.0').name}"
        wanted = ("--python", "3.9", "termcolor==1.1.0", f"ebtest-far @ {url}", "--apt", "tree")
        user("render", *wanted, "-o", tmp_path / "context")
        lock = read_lock(tmp_path / "context/envbuild.lock")
        assert lock.sdists
        with connected(user, index) as (engine, sources):
            sources = replace(sources, wheel_urls=(url,))
            images = (
                build_untrusted(lock, engine, sources, matrix=load_matrix()),
                build(render(lock), engine, sources),
            )
    assert images[0].id != images[1].id
    assert images[0].variables == images[1].variables
    assert differences(*(contents(user, image.ref) for image in images))[0] == []
    user("prune", *(image.ref for image in images))
