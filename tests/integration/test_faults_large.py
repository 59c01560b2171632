"""Faults that need an engine of their own, which starts with nothing."""

import os
import shutil
import signal
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import daemons
from tests.support.faults import FaultyIndex, filled, leftovers, mounted
from tests.support.marks import large
from tests.support.plans import eventually
from tests.support.user import new_user, with_podman

pytestmark = [large, pytest.mark.timeout(3600)]

_DISK = "size=5g,mode=755"
_SLOW_IMPORT = "import time; time.sleep(4)"


class Daemon:
    """A dockerd that can be killed, and started again on the same storage."""

    def __init__(self, root, stack):
        self.root, self._stack = root, stack
        self.start()

    def start(self):
        self.process = self._stack.enter_context(daemons.dockerd(self.root))

    def kill(self):
        self.process.kill()
        self.process.wait()
        # Its containerd has died with it, but would be taken for alive until it is reaped.
        (self.root / "run/containerd/containerd.pid").unlink()


@pytest.fixture(scope="module")
def daemon():
    with daemons.short_folder() as root, mounted(root, _DISK), ExitStack() as stack:
        yield Daemon(root, stack)


@pytest.fixture(scope="module")
def own_docker(daemon, give_base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docker") / "Données de José"
    user = new_user(folder, "docker", DOCKER_HOST=f"unix://{daemon.root}/sock")
    give_base(user)
    return replace(user, engine_command=("docker",)), daemon.root


@pytest.fixture(scope="module")
def own_embedded():
    """It is not installed yet."""
    with daemons.short_folder() as root, mounted(root, _DISK):
        yield new_user(root / "Données de José", "embedded"), root


@pytest.fixture(params=["own_docker", "own_embedded"])
def own(request):
    """A user, and the disk of their engine."""
    user, disk = request.getfixturevalue(request.param)
    user("base")
    return (user if user.engine_command else with_podman(user)), disk


@pytest.fixture
def faulty(tmp_path):
    with FaultyIndex(tmp_path / "index") as server:
        yield server


@pytest.fixture
def make(faulty, tmp_path):
    """A command that no engine has built, whose verification takes a while."""
    padding = "#" * 3_000_000
    faulty.add("ebtest-frail", "1.0", code=f"{_SLOW_IMPORT}  # {tmp_path}\n{padding}")
    return ("make", "--python", "3.12", "ebtest-frail", "--extra-index-url", faulty.url)


def wait_for(process, words):
    said = ""
    for line in process.stdout:
        said += line
        if words in line:
            return
    pytest.fail(f"it never said {words}:\n{said}")


def ending(process):
    said = process.stdout.read()
    assert "envbuild/cli/app.py" not in said, said
    return process.wait(), said


def locked(user, make, tmp_path):
    """From now on, only a build asks the index for the wheel."""
    user("render", *make[1:], "-o", tmp_path / "context")


@pytest.mark.usefixtures("interruptible")
def test_a_first_make_is_interrupted_and_killed_at_each_stage(own_embedded, make):
    user, _ = own_embedded
    data = Path(user.env["ENVBUILD_HOME"], "data")
    stages = [
        ("Installing podman from", None),
        ("for envbuild alone", lambda: any(data.glob("tools/podman/*"))),
        ("Locking", None),
        ("Bootstrapping", lambda: any(data.parent.glob("cache/envbuild/work/*/files/base.tar"))),
        *((f"Building: {step}", None) for step in ("Installers", "Python", "Your packages")),
        ("Saving the image", None),
        ("Verifying", lambda: with_podman(user).engine("ps", "--quiet")),
    ]
    for words, condition in stages:
        for number, code in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
            with user.start(*make) as process:
                wait_for(process, words)
                eventually(condition or (lambda: True), process)
                process.send_signal(number)
                status, said = ending(process)
            assert status == code, (words, said)
    assert user.json(*make)["status"] == "passed"
    user("prune")
    assert leftovers(with_podman(user)) == []


# Podman needs room for spare copies of a layer too.
@pytest.mark.parametrize(
    ("own", "room"),
    [("own_docker", 0), ("own_embedded", 0), ("own_embedded", 8e6)],
    indirect=["own"],
)
def test_the_engines_disk_fills_during_a_build(own, make, faulty, tmp_path, room):
    user, disk = own
    locked(user, make, tmp_path)
    with faulty.failing("stall", "whl", times=1), user.start(*make) as process:
        eventually(faulty.held.is_set, process)
        with filled(disk, int(room)):
            faulty.released.set()
            status, said = ending(process)
    assert (status, "Free some" in said) == (3, True), said
    assert user.json(*make)["status"] == "passed"
    assert leftovers(user) == []


def test_the_engines_disk_is_full_for_verification(own, make):
    user, disk = own
    verify = ("verify", user.json(*make)["image"]["ref"], "--gpu", "T4")
    with filled(disk):
        assert "Free some" in user.json(*verify, code=3)["error"]["hint"]
    assert user.json(*verify)["status"] == "passed"


@pytest.mark.parametrize("stage", ["build", "verification"])
def test_docker_dies(own_docker, daemon, make, faulty, tmp_path, stage):
    user, _ = own_docker
    locked(user, make, tmp_path)
    with faulty.failing("stall", "whl", times=1), user.start(*make) as process:
        eventually(faulty.held.is_set, process)
        if stage == "verification":
            faulty.released.set()
            eventually(lambda: user.engine("ps", "--quiet"), process)
        daemon.kill()
        status, said = ending(process)
    daemon.start()
    assert (status, "Start it" in said) == (3, True), said
    assert user.json(*make)["status"] == "passed"


@pytest.mark.parametrize("part", ["build", "service"])
def test_podman_dies(own_embedded, make, faulty, tmp_path, part):
    own_embedded[0]("base")
    user = with_podman(own_embedded[0])
    locked(user, make, tmp_path)
    with faulty.failing("stall", "whl", times=1), user.start(*make) as process:
        eventually(faulty.held.is_set, process)
        if part == "service":
            faulty.released.set()
            eventually(lambda: user.engine("ps", "--quiet"), process)
        children = user.run("ps", "--ppid", process.pid, "-ww", "-o", "pid,args").stdout
        [podman] = (line for line in children.splitlines() if f" {part} " in line)
        os.kill(int(podman.split()[0]), signal.SIGKILL)
        status, said = ending(process)
    assert (status, "stopped" in said) == (3, True), said
    assert user.json(*make)["status"] == "passed"
    user("prune")
    assert leftovers(user) == []


def test_a_user_who_is_not_root_builds_with_docker(own_docker, daemon, make):
    python = shutil.which(f"python3.{sys.version_info.minor}", path=os.defpath)
    daemons.need(python, "this Python in /usr/bin, to act as another user")
    own = daemon.root / "Chez Zoé"
    user = new_user(own, "docker", DOCKER_HOST=own_docker[0].env["DOCKER_HOST"], HOME=str(own))
    user.run("chown", "-R", "65534:65534", own)
    paths = [Path(__file__).parents[2], *(path for path in sys.path if "site-packages" in path)]
    user = user.with_env(PYTHONPATH=os.pathsep.join(map(str, paths)))
    nobody = ("setpriv", "--reuid=65534", "--regid=65534")
    outsider = replace(user, program=(*nobody, "--clear-groups", python, "-menvbuild"))
    assert "docker group" in outsider.json(*make, code=3)["error"]["hint"]
    group = f"--groups={(daemon.root / 'sock').stat().st_gid}"
    member = replace(user, program=(*nobody, group, python, "-menvbuild"))
    ref = member.json(*make)["image"]["ref"]
    member("run", ref, "--", "touch", "mine")
    assert (member.folder / "mine").stat().st_uid == 65534


def test_prune_all_waits_for_the_build_and_then_removes_it(own, make, faulty, tmp_path):
    user, _ = own
    locked(user, make, tmp_path)
    with faulty.failing("stall", "whl", times=1), user.start(*make) as process:
        eventually(faulty.held.is_set, process)
        with user.start("prune", "--all") as pruning:
            wait_for(pruning, "Waiting")
            faulty.released.set()
            endings = ending(process), ending(pruning)
    assert [status for status, _ in endings] == [0, 0], endings
    assert user.json("images") == []
