"""The examples for CI systems."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from envbuild.cli.app import create_app
from envbuild.engines import conda_tools
from envbuild.indexes.settings import Sources
from envbuild.util.progress import SILENT

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples/ci").glob("*.yml"))


def test_actionlint_accepts_every_workflow(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVBUILD_HOME", str(tmp_path))
    programs = (
        conda_tools.install_tool("actionlint", ["actionlint"], Sources.discover(), SILENT) / "bin"
    )
    files = [*ROOT.glob("examples/ci/github-*.yml"), *ROOT.glob(".github/workflows/*.yml")]
    env = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["actionlint", *files], env=env, capture_output=True, text=True)
    assert (len(files), result.returncode, result.stdout + result.stderr) == (4, 0, "")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_envbuild_takes_each_command_in_it(path):
    text = yaml.safe_dump(yaml.safe_load(path.read_text()), width=1000)
    lines = re.findall(r"envbuild ((?:certify|report) [^\n)>]*)", text)
    assert {line.split()[0] for line in lines} == {"certify", "report"}
    for name, *arguments in map(shlex.split, lines):
        get_command(create_app()).commands[name].make_context(name, arguments)
