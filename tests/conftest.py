import compileall
import os
from pathlib import Path

import pytest

# No test contacts anything but loopback and the package sources that this machine is set up for.
os.environ["ENVBUILD_MIRRORS_ONLY"] = "1"

# These build full CUDA stacks. They run beside the other Docker tests, on a daemon of their own.
_CUDA_STACK_TESTS = {"test_frameworks.py", "test_planted.py", "test_tutorial.py"}


def pytest_sessionstart():
    # As an install does. Under PYTHONDONTWRITEBYTECODE each command would compile envbuild anew.
    compileall.compile_dir(Path(__file__).parents[1] / "envbuild", quiet=2)


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.xdist_group(_group_name(item)))


def _group_name(item):
    """Keep tests that share image layers in one process. A free process takes the next group."""
    if item.path.parent.name != "integration":
        return "unit"
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    engines = [name for name in ("docker", "embedded") if name in item.fixturenames]
    engine = parameters.get("user") or next(iter(engines), None)
    if engine == "docker" and item.path.name in _CUDA_STACK_TESTS:
        return "docker-cuda"
    return engine or item.path.stem


@pytest.fixture(scope="session")
def shared_cases():
    """A folder of cases from public bug reports, which is not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "cases"
    if not folder.is_dir():
        pytest.skip("there is no ../shared/cases")
    return folder
