"""Which Debian packages a lock gets, and which of them move when it is made again."""

import pytest
from msgspec import structs

from envbuild.indexes.settings import Sources
from envbuild.locking.debian.debian_lock import add_debian_packages
from envbuild.model.lock import parse_lock
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.paths import cache_dir
from tests.support.debian import trusted_mirror

SOURCES = Sources(mirrors_only=True)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    with trusted_mirror(tmp_path, monkeypatch) as found:
        yield found


@pytest.fixture
def locked(mirror, sample_lock):
    def make(*names, day=1, **options):
        mirror.publish(day)
        wanted = structs.replace(sample_lock, apt_requested=names)
        return add_debian_packages(wanted, SOURCES, **options)

    return make


def versions(lock, layer):
    return {package.name: package.version for package in lock.apt if package.layer == layer}


def test_a_new_lock_has_the_base_the_compiler_and_what_was_asked_for(mirror, shelf):
    mirror.add("git", "1:2.39", Depends="libcurl, libc6", Recommends="less")
    mirror.add("libcurl", "7.88-10")
    mirror.add("libcurl", "7.88-10+deb12u1", "debian-security")
    mirror.add("less", "590")
    mirror.publish()
    shelf.add("six", "1.0")
    lock = shelf.lock("six", apt=["git"])
    assert versions(lock, "base").keys() == {"apt", "ca-certificates", "libc6", "usr-is-merged"}
    assert versions(lock, "compiler") == {"g++": "4:12.2.0-3", "libc6-dev": "2.36-9"}
    assert versions(lock, "requested") == {"git": "1:2.39", "libcurl": "7.88-10+deb12u1"}
    assert parse_lock(lock.dumps(), "it") == lock
    assert (lock.schema, b"127.0.0.1" in lock.dumps()) == (2, False)
    # The solution that was prepared while uv solved is the one that was used.
    assert len(list(cache_dir("apt").glob("solution-*"))) == 1


def test_alternatives_and_virtual_packages(mirror, locked):
    mirror.add("app", "1", Depends="first | second, absent | awk (>= 2), helper:any")
    mirror.add("helper", "1", **{"Pre-Depends": "second"})
    mirror.add("old-awk", "1", Provides="awk", Priority="important")
    mirror.add("new-awk", "1", Provides="awk (= 2), only-one")
    for name in ("first", "second"):
        mirror.add(name, "1")
    assert versions(locked("app"), "requested").keys() == {"app", "helper", "second", "new-awk"}
    assert versions(locked("only-one"), "requested").keys() == {"new-awk"}
    with pytest.raises(BadInputError, match="virtual") as error:
        locked("awk")
    assert "old-awk, new-awk" in error.value.hint


def test_a_conflict_leads_to_another_alternative_or_is_named(mirror, locked):
    mirror.add("app", "1", Depends="first | second")
    mirror.add("first", "1", Depends="enemy")
    mirror.add("enemy", "1", Breaks="app (<< 2)")
    mirror.add("second", "1")
    assert versions(locked("app"), "requested").keys() == {"app", "second"}
    with pytest.raises(BadInputError, match="enemy conflicts with app 1"):
        locked("app", "enemy")


def test_an_older_version_takes_its_exact_dependencies_back_with_it(mirror, locked):
    mirror.add("libc6", "2.36-10", "debian-security")
    mirror.add("libc6-dev", "2.36-10", "debian-security", Depends="libc6 (= 2.36-10)")
    assert versions(locked(), "base")["libc6"] == "2.36-10"
    assert versions(locked("libc6-dev=2.36-9"), "base")["libc6"] == "2.36-9"


@pytest.mark.parametrize(
    ("name", "message", "hint"),
    [("libc6-deb", "no package libc6-deb", "libc6-dev"), ("apt=9", "no version 9", "It has 1")],
)
def test_what_debian_lacks_is_refused_while_locking(locked, name, message, hint):
    with pytest.raises(BadInputError, match=message) as error:
        locked(name)
    assert hint in error.value.hint


def test_the_same_request_keeps_every_pin_without_the_mirror(mirror, locked):
    mirror.add("tree", "1")
    first = locked("tree")
    mirror.add("tree", "2")
    mirror.server.requests.clear()
    assert locked("tree", previous=first, day=2) == first
    assert mirror.server.requests == []
    assert versions(locked("tree", previous=first, upgrade=["tree"]), "requested") == {"tree": "2"}


def test_a_changed_request_moves_only_what_it_must(mirror, locked):
    for name in ("tree", "lib", "gone"):
        mirror.add(name, "1")
    first = locked("gone", "lib", "tree")
    for name in ("tree", "lib"):
        mirror.add(name, "2", "debian-security")
    mirror.add("app", "1", Depends="lib (>= 2)")
    second = locked("app", "lib", "tree", previous=first, day=2)
    assert versions(second, "requested") == {"app": "1", "lib": "2", "tree": "1"}
    assert {package.name for package in set(second.apt) - set(first.apt)} == {"app", "lib"}


def test_a_repeated_lock_asks_the_mirror_nothing(mirror, locked, sample_lock):
    first = locked()
    mirror.server.requests.clear()
    assert add_debian_packages(sample_lock, SOURCES) == first
    assert mirror.server.requests == []


def test_a_custom_base_locks_nothing_and_says_so(mirror, sample_lock):
    wanted = structs.replace(sample_lock, apt_requested=("tree",), base="ubuntu:24.04")
    lock = add_debian_packages(wanted, SOURCES)
    assert (lock.apt, mirror.server.requests) == ((), [])
    assert "not locked" in lock.notes[-1]


def test_pins_are_not_given_up_for_want_of_a_mirror(locked, monkeypatch):
    first = locked()
    monkeypatch.delenv("ENVBUILD_APT_MIRROR")
    with pytest.raises(UnavailableError, match="No Debian mirror"):
        locked("tree", previous=first)
