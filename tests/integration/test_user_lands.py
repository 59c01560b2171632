"""``make`` and ``run`` on other distributions than the one that runs the tests, without root."""

import pytest

from tests.support import daemons, registries
from tests.support.accounts import UID, new_home
from tests.support.marks import large
from tests.support.user_lands import (
    PYTHON,
    conda_prefix,
    debian_mirror,
    enter,
    like_ubuntu,
    without_apt,
)

pytestmark = large


@pytest.fixture
def home():
    with new_home() as folder:
        yield folder


@pytest.fixture
def root():
    with daemons.short_folder() as folder:
        folder.chmod(0o755)
        yield folder


@pytest.fixture
def empty_server():
    with registries.serving(lambda request: (404, {}, b"")) as address:
        yield address


def make_and_run(user, small):
    """Return what ``make`` said."""
    result = user("make", *small)
    [image] = user.json("images")
    assert image["status"] == "passed"
    user("run", image["ref"], "--", "sh", "-c", "python -c 'import ebtest_greeting' && touch made")
    assert (user.folder / "made").stat().st_uid == UID
    return result.stderr


def test_ubuntu_22_04_with_its_old_podman(root, home, small, empty_server):
    like_ubuntu(root, "22.04", "jammy", "bookworm", empty_server)
    old = conda_prefix(home.parent / "old", "podman=3.4")
    (root / "usr/bin/podman").symlink_to(old / "bin/podman")
    user = enter(root, home, conda_prefix(home.parent / "python", PYTHON))
    # Without a folder there, this Podman would not even print its version.
    user = user.with_env(XDG_RUNTIME_DIR=str(home))
    assert "Podman 3.4 is too old" in user("doctor", code=None).stdout
    assert "Podman 3.4 is too old" in make_and_run(user, small)
    assert "too old" in user.json("make", *small, "--engine=podman", code=3)["error"]["message"]


def test_ubuntu_24_04(root, home, small, empty_server):
    like_ubuntu(root, "24.04", "noble", "trixie", empty_server)
    make_and_run(enter(root, home, conda_prefix(home.parent / "python", PYTHON)), small)


def test_a_distribution_without_apt(root, home, small):
    without_apt(root, home.parent / "tools")
    user = enter(root, home, conda_prefix(home.parent / "python", PYTHON))
    make_and_run(user.with_env(ENVBUILD_APT_MIRROR=debian_mirror()), small)
