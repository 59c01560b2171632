import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from envbuild.cli.app import invoke
from envbuild.indexes.python_index import find_uv
from envbuild.locking.from_env import interpreter
from envbuild.model.lock import read_lock
from envbuild.util.paths import cache_dir
from tests.support.offline import Shelf

_SETTINGS = ("PIP_", "UV_", "CONDA", "MAMBA", "ENVBUILD_", "DOCKER_", "XDG_", "NETRC")


@pytest.fixture(autouse=True)
def blank_machine(tmp_path_factory, monkeypatch):
    """An empty home and working folder, with none of this machine's settings, programs or GPUs.

    The machine counts as x86-64 on any processor, since that decides the default platform.
    """
    root = tmp_path_factory.mktemp("machine")
    for name in list(os.environ):
        if name.startswith(_SETTINGS) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("home", "bin", "work"):
        (root / name).mkdir()
    monkeypatch.setenv("HOME", str(root / "home"))
    monkeypatch.setenv("PATH", str(root / "bin"))
    monkeypatch.setenv("ENVBUILD_HOME", str(root / "envbuild"))
    monkeypatch.setenv("ENVBUILD_MIRRORS_ONLY", "1")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{root}/no-docker")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setattr(
        "envbuild.model.platform.python_platform", SimpleNamespace(machine=lambda: "x86_64")
    )
    if os.uname().machine != "x86_64":
        # So does a virtual environment that a test makes from this Python.
        monkeypatch.setitem(interpreter._SYSTEM_LABELS, "linux", "x86_64")
    monkeypatch.chdir(root / "work")
    return root


class Reply(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run a command line in this process."""

    def run(*arguments):
        code = invoke([str(argument) for argument in arguments])
        return Reply(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def uv_cache(tmp_path_factory):
    """A cache in which uv has already examined this Python, which takes longer than a solve."""
    folder = tmp_path_factory.mktemp("uv-cache")
    command = [find_uv(), "python", "find", sys.executable, "--no-config", "--cache-dir", folder]
    subprocess.run(command, check=True, capture_output=True)
    return folder


@pytest.fixture
def shelf(tmp_path, monkeypatch, uv_cache):
    """Package sources in a folder, which pip and conda are set up to use and nothing else."""
    shutil.copytree(uv_cache, cache_dir("uv"), dirs_exist_ok=True)
    found = Shelf(tmp_path / "shelf")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(found.wheels))
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", found.folder.as_uri())
    return found


@pytest.fixture
def sample_lock():
    return read_lock(Path(__file__).parents[1] / "samples/lock-1.json")
