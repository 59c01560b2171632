"""Dependency files that were cut down from public repositories lock as their cases expect."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from envbuild.model.lock import read_lock
from tests.support.marks import large

_FOLDER = Path(__file__).resolve().parents[3] / "shared" / "cases" / "projects"
CASES = sorted(path.parent.name for path in _FOLDER.glob("*/expect.json"))


def locked_versions(lock):
    """The versions by origin and name. A conda package also counts under what it provides."""
    wheels = {entry.name: entry.version for entry in lock.distributions}
    conda = {name: version for p in lock.conda for name, version in p.provides.items()}
    conda |= {canonicalize_name(p.name): p.version for p in (*lock.conda, *lock.toolkit)}
    return {"wheel": wheels, "conda": conda, "any": conda | wheels}


@large
@pytest.mark.parametrize("case", CASES)
def test_a_public_project_locks(shared_cases, case, tmp_path, monkeypatch):
    monkeypatch.setenv("ENVBUILD_HOME", str(tmp_path.parent / "project-cases-home"))
    monkeypatch.setenv("ENVBUILD_MIRRORS_ONLY", "1")
    folder = shared_cases / "projects" / case
    expected = json.loads((folder / "expect.json").read_text())
    command = [sys.executable, "-m", "envbuild", "render", "-r", str(folder / expected["file"])]
    command += ["--gpu", expected["gpu"], "--driver", expected["driver"], "-o", "out"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    locked = locked_versions(read_lock(tmp_path / "out" / "envbuild.lock"))
    for name, expectation in expected["locks"].items():
        origin, _, versions = expectation.partition(" ")
        assert name in locked[origin], f"{name} is not locked from {origin}"
        assert SpecifierSet(versions).contains(locked[origin][name], prereleases=True), name
    assert not locked["wheel"].keys() & set(expected["never"])
