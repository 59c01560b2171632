"""Environments of this machine that are odd."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gpu import compile_library


@pytest.fixture
def venv(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    return (tmp_path / "env").rename(folder)


def site_of(venv):
    return Path(next(venv.glob("lib/*/site-packages")))


def test_a_name_that_is_not_utf_8_and_a_process_that_lingers(cli, venv):
    (site_of(venv) / os.fsdecode(b"lib\xff.so")).touch()
    (site_of(venv) / "linger.pth").write_text("import os; os.system('/bin/sleep 3600 &')")
    reply = cli("verify", "--python-path", venv, "--json")
    found = {check["name"]: check for check in reply.json["checks"]}
    assert (reply.code, found["frameworks"]["status"]) == (1, "failed")
    assert found["damaged libraries"]["detail"].endswith("lib?.so: it is empty")


def test_a_conda_environment_is_activated(cli, venv, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    compile_library(venv / "own/libonly.so.1", "")
    (site_of(venv) / "torch").mkdir()
    (site_of(venv) / "torch/__init__.py").write_text(
        "import ctypes, os; ctypes.CDLL('libonly.so.1'); raise ValueError(os.environ['KEPT'])"
    )
    for path, text in {
        "conda-meta/state": '{"env_vars": {"KEPT": "yes"}}',
        "conda-meta/broken.json": "",
        "etc/conda/activate.d/a.sh": 'echo noise; export LD_LIBRARY_PATH="$CONDA_PREFIX/own"',
    }.items():
        (venv / path).parent.mkdir(parents=True, exist_ok=True)
        (venv / path).write_text(text)
    checks = cli("verify", "--python-path", venv, "--json").json["checks"]
    assert (checks[1]["name"], checks[1]["detail"]) == ("import torch", "ValueError: yes")
