"""What the GPU tests share. docs/guides/offline-kit.md describes their variables."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from envbuild.matrix.tables import load_matrix
from tests.gpu.commands import PROGRAMS, Shell, record


def pytest_runtest_logreport(report):
    if report.when != "call" and report.passed:
        return
    if report.skipped:
        reason = details = report.longrepr[2].removeprefix("Skipped: ")
    else:
        details = report.longreprtext
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = crash.message if crash else details
    name = report.nodeid.partition("::")[2]
    record("test", name=name, outcome=report.outcome, reason=reason, details=details)


@pytest.fixture(scope="session")
def driver_answer():
    """The driver's own list of GPUs. If envbuild overlooks one, a test must fail and not skip."""
    command = [sys.executable, "-I", PROGRAMS / "use_driver.py", "list"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return json.loads(result.stdout) if result.stdout else {"error": result.stderr}


@pytest.fixture(scope="session")
def gpus(driver_answer):
    """The name, compute capability and UUID of each GPU, in CUDA's order."""
    if "error" in driver_answer:
        pytest.skip(f"there is no working GPU ({driver_answer['error']})")
    return driver_answer["gpus"]


@pytest.fixture(scope="session", autouse=True)
def _gpu_or_kit(request):
    """Only the kit runs the tests that prepare for a GPU where there is none, as a rehearsal."""
    if "ENVBUILD_TESTS_RECORDS" not in os.environ:
        request.getfixturevalue("gpus")


@pytest.fixture(scope="session")
def scratch():
    """A folder that other users may read, with a path that is short enough for sockets."""
    folder = Path(tempfile.mkdtemp(prefix="eb-"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def shell(scratch):
    variables = {"ENVBUILD_HOME": str(scratch / "home"), "ENVBUILD_ENGINE": "embedded"}
    return Shell(os.environ | variables | {"ENVBUILD_MIRRORS_ONLY": "1"}, scratch)


@pytest.fixture(scope="session")
def python():
    """The interpreter that has the frameworks."""
    return os.environ.get("ENVBUILD_TESTS_PYTHON", sys.executable)


@pytest.fixture(scope="session")
def installed(shell, python):
    """What ``programs/list_files.py`` says of that interpreter and its frameworks."""
    modules = {row.name: row.module for row in load_matrix().frameworks.values()}
    listing = shell.folder / "installed.json"
    shell.run(python, PROGRAMS / "list_files.py", json.dumps(modules), listing)
    return json.loads(listing.read_text())


@pytest.fixture(scope="session")
def frameworks(installed, python):
    """The names of the installed frameworks."""
    if not installed["frameworks"]:
        pytest.skip(f"{python} has no framework")
    return sorted(installed["frameworks"])
