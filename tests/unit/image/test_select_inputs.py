"""Which edits to an editable package change what its extensions are compiled from."""

import importlib
import sys

import pytest

from envbuild.util.resources import data_path
from tests.support.projects import write_folder

PROJECT = {
    "setup.py": "import tools.flags\nopen('README.md'), open('arch.list'), 'app/__init__.py'",
    "tools/__init__.py": "",
    "tools/flags.py": "from . import more",
    "tools/more.py": "",
    "arch.list": "sm_75",
    "README.md": "# App",
    "csrc/kernel.cu": "",
    "csrc/kernel.cuh": "",
    "app/__init__.py": "__version__ = '1.0'\nimport torch",
    "app/model.py": "",
    "app/config.yaml": "",
}


@pytest.fixture
def inputs(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(data_path("templates") / "builders")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    script = importlib.import_module("select_inputs")

    def archive(edits):
        source = write_folder(tmp_path / "source", PROJECT | edits)
        script.write_tar(script.select_files(source), tmp_path / "inputs.tar")
        return (tmp_path / "inputs.tar").read_bytes()

    return archive


@pytest.mark.parametrize(
    ("file", "text", "recompiles"),
    [
        ("app/model.py", "edited = True", False),
        ("app/__init__.py", "__version__ = '1.0'\nedited = True", False),
        ("app/new/__init__.py", "", False),
        ("app/config.yaml", "edited: true", False),
        ("README.md", "# Edited", False),
        ("app/__init__.py", "__version__ = '1.1'", True),
        ("csrc/kernel.cuh", "// edited", True),
        ("csrc/new.cpp", "", True),
        ("tools/more.py", "edited = True", True),
        ("arch.list", "sm_80", True),
    ],
)
def test_only_what_the_build_reads_compiles_again(inputs, file, text, recompiles):
    before = inputs({})
    assert (inputs({file: text}) != before) == recompiles
