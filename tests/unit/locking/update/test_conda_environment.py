"""``replay --with`` and ``bisect`` on a lock that has conda packages."""

import pytest
from packaging.version import Version

from envbuild.locking.update.lock_diff import diff_locks
from envbuild.locking.update.release_range import releases_between
from envbuild.locking.update.relock import relock
from envbuild.matrix.tables import load_matrix
from envbuild.model.target import Target
from tests.support.conda_archives import write_conda_module
from tests.support.projects import package, write_folder


@pytest.fixture
def old(shelf, tmp_path):
    """Conda packages with wheels and a local folder on top. All have had newer releases since."""
    for version in ("1.0", "2.0"):
        write_conda_module(shelf.channel, "sim-core", version)
        write_conda_module(shelf.channel, "sim", version, depends=["sim-core"])
        shelf.add("plot", version, requires=["sim-core"])
        shelf.add("tool", version)
        if version == "1.0":
            shelf.add("wheel", "1.0")
            app = write_folder(tmp_path / "app", package("app", install_requires=["tool"]))
            lock = shelf.lock(
                "plot", str(app), conda=["sim"], python="3.12", variables=[("A", "1")]
            )
    return lock


@pytest.mark.parametrize(
    ("change", "moved"), [("sim-core==2.0", "sim-core (conda)"), ("tool>1", "tool")]
)
def test_only_the_named_package_moves(shelf, old, change, moved):
    new = relock(old, [change], Target(), shelf.sources(), matrix=load_matrix())
    assert [(each.name, each.after) for each in diff_locks(old, new)] == [(moved, "2.0")]
    assert (new.requested, new.environment) == (old.requested, {"A": "1"})


def test_the_releases_of_a_conda_package_come_from_its_channel(shelf, old):
    shelf.add("sim", "1.5")
    releases = releases_between(
        "sim", old, Version("1"), Version("3"), shelf.sources(), load_matrix()
    )
    assert releases == [(Version("1.0"), None), (Version("2.0"), None)]
