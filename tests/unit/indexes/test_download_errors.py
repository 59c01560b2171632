"""The patterns for uv's and rattler's messages match what the installed tools really print."""

import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from envbuild.indexes.conda_forge import solve_conda_packages
from envbuild.indexes.conda_solver import CondaSolver
from envbuild.indexes.download_errors import (
    HASH_MISMATCH,
    NETWORK_FAILURE,
    find_download_hint,
    is_explained_failure,
    reports_no_solution,
)
from envbuild.indexes.python_index import find_uv
from envbuild.model.image_system import ImageSystem
from envbuild.model.platform import LINUX_AMD64
from envbuild.util.errors import BadInputError
from envbuild.util.process import run_captured
from tests.support.faults import ADVICE, FaultyIndex

OPENSSL = shutil.which("openssl")


@pytest.fixture
def index(tmp_path):
    with FaultyIndex(tmp_path / "index") as server:
        server.add("app", "1.0")
        yield server


def uv_error(index_url, requirement="app", timeout=30):
    """Return what uv prints when it fails to install a requirement from an index."""
    Path("requirements.txt").write_text(requirement)
    command = [find_uv(), "pip", "install", "-r", "requirements.txt", "--target=installed"]
    command += ["--no-config", "--no-cache", f"--python={sys.executable}"]
    env = {"UV_DEFAULT_INDEX": index_url, "UV_HTTP_RETRIES": "0", "UV_HTTP_TIMEOUT": str(timeout)}
    result = run_captured(command, env)
    assert result.returncode != 0
    return result.stderr


@pytest.mark.parametrize(("fault", "words"), ADVICE.items())
def test_each_fault_that_uv_reports_gets_its_hint(index, fault, words):
    with index.failing(fault, r"app.*\.whl"):
        output = uv_error(index.url, timeout=1 if fault == "stall" else 30)
    assert words in find_download_hint(output), output
    assert re.search(NETWORK_FAILURE, output), output
    assert not reports_no_solution(output)


def test_a_wrong_hash_is_called_damage(index):
    output = uv_error(index.url, f"app==1.0 --hash=sha256:{'0' * 64}")
    assert "damaged" in find_download_hint(output), output
    assert re.search(HASH_MISMATCH, output), output


@pytest.mark.skipif(not OPENSSL, reason="needs openssl")
def test_an_untrusted_certificate_is_recognised(blank_machine, tmp_path):
    (blank_machine / "bin/openssl").symlink_to(OPENSSL)
    index = FaultyIndex(tmp_path / "index")
    index.encrypt(tmp_path)
    with index:
        output = uv_error(index.url.replace("http:", "https:"))
    assert "SSL_CERT_FILE" in find_download_hint(output), output


def test_a_refused_connection_is_not_blamed_on_the_cache():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        output = uv_error(f"http://127.0.0.1:{not_listening.getsockname()[1]}")
    assert is_explained_failure(output), output
    assert re.search(NETWORK_FAILURE, output), output


def test_uvs_conflict_is_no_download_failure(index):
    output = uv_error(index.url, "app>=2")
    assert reports_no_solution(output), output
    assert find_download_hint(output) is None


def test_an_unknown_failure_of_uv_is_not_explained(index):
    assert not is_explained_failure(uv_error(index.url, "app =! 1"))


def test_a_solver_that_died_while_it_was_idle_is_started_again(shelf):
    with CondaSolver(shelf.sources(), ImageSystem(LINUX_AMD64, "2.36")) as solver:
        solver.preload()
        [process] = solver._processes.values()
        process.kill()
        process.wait()
        assert [each.name for each in solve_conda_packages(["python 3.12.*"], solver)] == ["python"]


def test_rattlers_conflict_is_bad_input(shelf):
    with CondaSolver(shelf.sources(), ImageSystem(LINUX_AMD64, "2.36")) as solver:
        solver.preload()
        with pytest.raises(BadInputError, match="conda-forge does not offer python 1"):
            solve_conda_packages(["python 1.*"], solver)
