"""Real engines, each with storage of its own that is removed at the end."""

import os
import platform
import shutil
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from envbuild.matrix.tables import load_matrix
from envbuild.nvidia.host.local_machine import local_machines
from tests.support import bootstrapped, daemons, registries
from tests.support.plain import Plain
from tests.support.user import new_user, with_podman
from tests.support.wheels import Index

PYTHON = ("--python", "3.12")


@pytest.hookimpl(trylast=True)  # after pytest's own sorting, by the parameter of ``user``
def pytest_collection_modifyitems(items):
    # The quick tests speak first. Tidying empties the engine, so any later test would rebuild.
    here = Path(__file__).parent
    items.sort(key=lambda item: (here in item.path.parents, item.path == here / "test_tidying.py"))


@pytest.fixture(scope="session")
def give_base(tmp_path_factory):
    """Runs a user's ``envbuild base``, with one bootstrap for all the engines of this run."""
    folder = tmp_path_factory.getbasetemp()
    archive = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "base.tar"
    program = (sys.executable, "-P", bootstrapped.__file__, archive)
    return lambda user: replace(user, program=program)("base")


@pytest.fixture(scope="session")
def docker(tmp_path_factory, give_base):
    folder = tmp_path_factory.mktemp("docker")
    with daemons.docker_daemon() as host:
        user = new_user(folder, "auto", DOCKER_HOST=host, DOCKER_CONFIG=str(folder / "config"))
        give_base(user)
        yield replace(user, engine_command=("docker",))
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def embedded(give_base):
    daemons.need(sys.platform == "linux" and platform.machine() == "x86_64", "x86-64 Linux")
    daemons.need(os.geteuid() == 0 or shutil.which("newuidmap"), "root or newuidmap")
    # Short enough for the socket that publishing a port takes.
    folder = Path(tempfile.mkdtemp(prefix="eb-", dir="/tmp"))
    user = new_user(folder, "embedded")
    assert "Installing podman" in give_base(user).stderr
    user = with_podman(user)
    yield user
    user.engine("rmi", "--all", "--force")
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session", params=["docker", "embedded"])
def user(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    """A private index with a password."""
    with Index(tmp_path_factory.mktemp("index"), password="correct-horse-battery") as server:
        server.add("ebtest-greeting", "1.0", requires=["ebtest-words"])
        server.add("ebtest-words", "2.0")
        yield server


@pytest.fixture(scope="session")
def small(index):
    """The arguments for a small image. More packages can follow."""
    return (*PYTHON, "--extra-index-url", index.url, "ebtest-greeting")


@pytest.fixture(scope="session")
def _made():
    return {}


@pytest.fixture
def image(user, small, _made):
    """The small image. It is made again only if a test has removed it."""
    ref = _made.get(user.folder)
    if not (ref and user.engine("images", "--quiet", ref)):
        ref = _made[user.folder] = user.json("make", *small)["image"]["ref"]
    return ref


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    with daemons.registry(folder) as address:
        yield address
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def private_registry(tmp_path_factory):
    """One that takes the login of ``tests.support.registries``."""
    folder = tmp_path_factory.mktemp("private")
    with registries.with_password(folder) as address:
        yield address
    shutil.rmtree(folder)


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT, and so would every process that it starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def no_gpu():
    if local_machines(matrix=load_matrix()):
        pytest.skip("this machine has a GPU")


@pytest.fixture(scope="session")
def plain_python(docker, give_base, tmp_path_factory):
    """Debian's Python and an empty virtual environment, from a plain Dockerfile."""
    give_base(docker)  # this process may have run the tidying tests already
    builder = Plain(docker, tmp_path_factory.mktemp("python"))
    yield builder.debian()
    builder.clear()


@pytest.fixture
def plain(docker, tmp_path_factory):
    builder = Plain(docker, tmp_path_factory.mktemp("context"))
    yield builder
    builder.clear()
