"""Changing some of a lock, and holding the rest still."""

import pytest
from msgspec import structs

from envbuild.compatibility.resolver import IncompatibleError
from envbuild.locking.solvers.interface import ConflictError
from envbuild.locking.update.lock_diff import diff_locks
from envbuild.locking.update.relock import relock
from envbuild.matrix.tables import load_matrix
from envbuild.model.target import Target
from envbuild.util.errors import BadInputError, UnavailableError
from tests.support.offline import add_source, versions
from tests.support.wheels import Index, write_wheel


def changed(shelf, lock, *changes, gpu=None, driver=None, sources=None):
    target = Target.parse([gpu] if gpu else [], driver, matrix=load_matrix())
    return relock(lock, changes, target, sources or shelf.sources(), matrix=load_matrix())


def moves(shelf, lock, *changes, **details):
    after = changed(shelf, lock, *changes, **details)
    return {change.name: change.after for change in diff_locks(lock, after)}


def swapped(lock, **entries):
    """The lock with other entries for some packages, or with none."""
    wheels = (entries.get(wheel.name, wheel) for wheel in lock.wheels)
    return structs.replace(lock, wheels=tuple(filter(None, wheels)))


def wheel_of(lock, name):
    return next(wheel for wheel in lock.wheels if wheel.name == name)


@pytest.fixture
def app(shelf):
    """A lock of app 2, after which newer releases of everything came out."""
    shelf.add("app", "1", requires=["lib>=1", "retired"])
    shelf.add("app", "2", requires=["lib>=2,<4", "helper"])
    for name, release in (("lib", "1"), ("lib", "2"), ("helper", "1"), ("retired", "1")):
        shelf.add(name, release)
    lock = shelf.lock("app", python="3.9", apt=["git"])
    shelf.add("app", "3", requires=["lib>=4", "helper"])
    shelf.add("app", "4", requires=["lib>=4", "helper>=2"])
    for name, release in (("lib", "3"), ("lib", "4"), ("lib", "5"), ("helper", "2"), ("pip", "2")):
        shelf.add(name, release)
    return lock


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("lib==3", {"lib": "3"}),
        ("LIB > 2", {"lib": "3"}),
        ("app==3", {"app": "3", "lib": "4"}),
        ("lib==5", {"app": "3", "lib": "5"}),
        ("app<2", {"app": "1", "helper": None, "retired": "1"}),
        ("retired", {"retired": "1"}),
    ],
)
def test_only_what_must_move_moves_and_no_further_than_it_must(shelf, app, change, expected):
    assert moves(shelf, app, change) == expected


def test_the_rest_of_the_lock_stays(shelf, app):
    after = changed(shelf, app, "lib==3")
    assert swapped(after, lib=wheel_of(app, "lib")) == app


def test_no_change_in_effect_gives_an_equal_lock(shelf, app):
    for change in ("lib==2", "app", "python==3.9", "app[none]", "lib==5; python_version<'3'"):
        assert changed(shelf, app, change) == app


def test_a_new_package_takes_its_newest_release_that_moves_nothing(shelf, app):
    for release in "234":
        shelf.add("plugin", release, requires=[f"helper>={int(release) - 2}"])
    assert moves(shelf, app, "plugin") == {"plugin": "3"}
    assert changed(shelf, app, "plugin").requested == ("app", "plugin")


def test_an_inconsistent_lock_stays_so(shelf, app):
    wrong = wheel_of(shelf.lock("lib==5"), "lib")
    broken = swapped(app, lib=wrong, helper=None, pip=None)
    assert moves(shelf, broken, "retired") == {"retired": "1"}
    assert moves(shelf, broken, "helper") == {"helper": "2"}
    assert moves(shelf, broken, "lib==3") == {"lib": "3"}


def test_what_an_extra_brought_stays(shelf):
    for release in "12":
        shelf.add("app", release, requires=["numpy; extra == 'fast'"])
    assert moves(shelf, shelf.lock("app[fast]"), "app==1") == {"app": "1"}


def test_a_file_that_no_source_has_is_held_with_all_that_it_may_need(shelf, app):
    (shelf.wheels / wheel_of(app, "pip").file).unlink()
    assert moves(shelf, app, "app==1") == {"app": "1", "retired": "1"}


def test_no_url_in_a_lock_or_in_its_wheels_is_followed(shelf, app, tmp_path):
    with Index(tmp_path) as index:
        url = f"{index.url}/helper-1-py3-none-any.whl"
        (shelf.wheels / wheel_of(app, "helper").file).unlink()
        lock = swapped(app, helper=structs.replace(wheel_of(app, "helper"), url=url))
        shelf.add("lib", "3.5", requires=[f"retired @ {index.url}/retired-1-py3-none-any.whl"])
        assert moves(shelf, lock, "lib==3.5") == {"lib": "3.5", "retired": "1"}
        assert wheel_of(changed(shelf, lock, "lib==3"), "helper").url == url
        assert index.requests == []


def test_a_wheel_by_its_path_replaces_the_same_version(shelf, app, tmp_path):
    path = write_wheel(tmp_path / "mine", "lib", "2", code="fixed = True")
    (change,) = diff_locks(app, changed(shelf, app, str(path)))
    assert (change.name, change.before[:9], change.after[:9]) == ("lib", "2 (sha256", "2 (sha256")
    with pytest.raises(BadInputError, match="does not exist"):
        changed(shelf, app, str(tmp_path / path.name))


def test_another_python_keeps_the_versions(shelf):
    for release, python in (("1", "39"), ("1", "310"), ("2", "310"), ("2", "311"), ("3", "311")):
        shelf.add("fast", release, tag=f"cp{python}-cp{python}-manylinux1_x86_64")
    lock = shelf.lock("fast", python="3.9")
    assert moves(shelf, lock, "python==3.10") == {
        "python": "3.10",
        "fast": "1 (fast-1-cp310-cp310-manylinux1_x86_64.whl)",
    }
    assert moves(shelf, lock, "python>=3.11") == {"python": "3.11", "fast": "2"}
    for impossible in ("fast==3", "python==3.12", "python==3.9.77", "python==4.0", "cuda==12.8"):
        with pytest.raises(ConflictError):
            changed(shelf, lock, impossible)


def test_python_2_and_source_packages_run_nothing(shelf):
    for name in ("pip", "setuptools", "wheel"):
        shelf.add(name, "0.9", tag="py2.py3-none-any")
    for release in ("1.0", "2.0"):
        add_source(shelf, "app", release)
    assert moves(shelf, shelf.lock("app", python="2.7"), "app==1.0") == {"app": "1.0"}
    assert not (shelf.folder / "ran").exists()


def test_a_source_package_brings_what_installs_it(shelf, app):
    shelf.add("wheel", "1")
    add_source(shelf, "old", "1")
    assert set(moves(shelf, swapped(app, pip=None), "old")) == {"old", "pip", "setuptools", "wheel"}


def test_a_conflict_is_told_from_network_trouble(shelf, app, tmp_path):
    with pytest.raises(ConflictError, match="app 3 needs lib>=4"):
        changed(shelf, app, "app==3", "lib==2")
    with Index(tmp_path, password="secret") as index:
        url = f"http://127.0.0.1:{index.server_port}"
        with pytest.raises(UnavailableError):
            changed(shelf, app, "lib==3", sources=shelf.sources(no_index=False, index_url=url))


@pytest.fixture
def torch(shelf):
    """A lock of torch 2.7.1, which is on CUDA 12.6 as 2.7.0 is. 2.8.0 is on 12.8."""
    for release, vision in (("2.1.2", "0.16.2"), ("2.7.0", "0.22.0"), ("2.7.1", "0.22.1")):
        shelf.add("torch", release, requires=["old-library"])
        shelf.add("torchvision", vision, requires=[f"torch=={release}"])
    shelf.add("torch", "2.8.0", requires=["new-library"])
    shelf.add("torchvision", "0.23.0", requires=["torch==2.8.0"])
    for name, release in (("old-library", "1"), ("new-library", "1"), ("numpy", "2.0")):
        shelf.add(name, release)
    return shelf.lock("torch==2.7.1", "torchvision", python="3.11")


def test_a_framework_goes_through_the_matrix_and_its_companions_follow(shelf, torch):
    assert moves(shelf, torch, "torch==2.7.0") == {"torch": "2.7.0", "torchvision": "0.22.0"}
    fresh = shelf.lock("torch==2.8.0", "torchvision", python="3.11")
    for change in ("pytorch==2.8", "torchvision==0.23.0", "torch>2.7.1", "cuda==12.8 torch"):
        assert changed(shelf, torch, *change.split()) == fresh


def test_a_new_builds_caps_hold_unless_the_user_says_otherwise(shelf, torch):
    old = changed(shelf, torch, "torch==2.1.2")
    assert (old.stack.cuda, versions(old)["numpy"]) == ("12.1", "1.0")
    assert moves(shelf, old, "numpy==2.0") == {"numpy": "2.0"}


def test_a_release_that_cannot_be_had_says_which_way(shelf, torch):
    with pytest.raises(IncompatibleError, match="sm_61"):
        changed(shelf, torch, "torch==2.8.0", gpu="GTX 1080 Ti")
    with pytest.raises(IncompatibleError, match="No known GPU build"):
        changed(shelf, torch, "torch==2.7.9")
    with pytest.raises(ConflictError, match=r"no wheel for Python 3\.11"):
        changed(shelf, torch, "torch==1.10.0")


def test_another_package_moves_or_judges_the_framework_only_if_it_must(shelf, torch):
    assert moves(shelf, torch, "numpy==1.0", gpu="RTX 5090") == {"numpy": "1.0"}
    assert changed(shelf, torch, "pytorch==2.7.1", gpu="RTX 5090") == torch
    shelf.add("trainer", "1", requires=["torch>=2.8"])
    assert changed(shelf, torch, "trainer").stack.frameworks == {"torch": "2.8.0"}
    with pytest.raises(ConflictError, match=r"trainer 1 needs torch>=2\.8"):
        changed(shelf, torch, "trainer", gpu="GTX 1080 Ti")


def test_a_framework_that_a_new_package_brings_is_fitted(shelf, torch):
    shelf.add("trainer", "1", requires=["torch"])
    after = changed(shelf, shelf.lock("numpy", python="3.11"), "trainer", gpu="GTX 1080 Ti")
    assert (after.stack.frameworks, after.stack.cuda) == ({"torch": "2.7.1"}, "12.6")


def test_the_vendors_variant_stays(shelf, torch, tmp_path):
    with Index(tmp_path / "vendor") as index:
        for release in ("2.7.0", "2.7.1"):
            index.add("torch", f"{release}+cu128", under="cu128", requires=["old-library"])
        index.add("torch", "2.8.0+cu126", under="cu126")
        sources = shelf.sources(torch_index=index.url, no_index=False, index_url=index.url)
        lock = shelf.lock("torch==2.7.1+cu128", python="3.11", sources=sources)
        assert moves(shelf, lock, "torch==2.7.0", sources=sources) == {"torch": "2.7.0+cu128"}
        assert moves(shelf, lock, "numpy==1.0") == {"numpy": "1.0"}
        plain = shelf.lock("torch==2.7.1", python="3.11")
        assert changed(shelf, plain, "cuda==12.8", sources=sources) == lock
        assert changed(shelf, plain, "torch==2.8.0", sources=sources).vendor_variant == "cu126"


def test_condas_toolkit_stays_within_a_cuda_series(shelf):
    for release in ("1.13.1", "1.15.5", "2.1.0"):
        shelf.add("tensorflow-gpu", release)
    shelf.add("tensorflow", "2.1.0")
    shelf.add_conda("cudatoolkit", "10.0.130")
    shelf.add_conda("cudnn", "7.6.5.32")
    lock = shelf.lock("tensorflow==1.15.5", python="3.7")
    for release in ("10.0.131", "10.1.243"):
        shelf.add_conda("cudatoolkit", release)
    assert moves(shelf, lock, "tensorflow==1.13.1") == {"tensorflow-gpu": "1.13.1"}
    assert moves(shelf, lock, "tensorflow==2.1.0")["cudatoolkit (conda)"] == "10.1.243"
