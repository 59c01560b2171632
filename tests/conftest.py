import compileall
import os
from pathlib import Path

import pytest

# No test contacts anything but loopback and the package sources that this machine is set up for.
os.environ["ENVBUILD_MIRRORS_ONLY"] = "1"


# These use Docker, but nothing that its other tests have built.
_SELF_CONTAINED = {"test_planted.py"}


def pytest_sessionstart():
    # As an install does. Under PYTHONDONTWRITEBYTECODE each command would compile envbuild anew.
    compileall.compile_dir(Path(__file__).parents[1] / "envbuild", quiet=2)


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.xdist_group(_group(item)))


def _group(item):
    """Tests that share built layers stay in one process. The next group goes to the first free."""
    engine = item.callspec.params.get("user") if hasattr(item, "callspec") else None
    engine = engine or next((n for n in ("docker", "embedded") if n in item.fixturenames), None)
    if engine and item.path.name not in _SELF_CONTAINED:
        return engine
    return item.path.stem if item.path.parent.name == "integration" else "others"


@pytest.fixture(scope="session")
def shared_cases():
    """A folder of cases from public bug reports, which is not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "cases"
    if not folder.is_dir():
        pytest.skip("there is no ../shared/cases")
    return folder
