import ast
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from envbuild import workloads

FILES = sorted(Path(workloads.__path__[0]).rglob("*.py"))
# Looked up before a test empties the PATH.
FOUND, ENV = shutil.which("python2.7"), dict(os.environ, PYENV_VERSION="2.7")

NEWER_NODES = (
    ast.JoinedStr,
    ast.AnnAssign,
    ast.NamedExpr,
    ast.Nonlocal,
    ast.YieldFrom,
    ast.MatMult,
)
NEWER_FIELDS = ("annotation", "returns", "cause", "kwonlyargs", "posonlyargs")


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_the_commonest_newer_syntax_is_absent(path):
    """For machines with no Python 2.7, where the next test is skipped."""
    nodes = list(ast.walk(ast.parse(path.read_text("ascii"))))
    assert not [node for node in nodes if isinstance(node, NEWER_NODES)]
    assert not [node for node in nodes for field in NEWER_FIELDS if getattr(node, field, None)]


def test_python_2_compiles_every_file_and_carries_out_a_plan(site):
    ask = [FOUND, "-c", "import sys; print(sys.executable)"]
    python = FOUND and subprocess.run(ask, env=ENV, capture_output=True, text=True).stdout.strip()
    if not python:
        pytest.skip("there is no python2.7")
    subprocess.run([python, "-m", "compileall", "-q", site.workloads], check=True)
    site.add_framework(work="raise ValueError(u'caf\\xe9')")
    site.install("six", "1", {"six.py": b""})
    plan = {"packages": True, "imports": ["six"], "frameworks": {"toy": ["six.py"]}}
    answers = site.answers(plan, python=python)
    assert answers["packages"]["facts"]["python"] == "2.7"
    assert answers.pop("toy first")["detail"].startswith("ValueError: ")
    assert [answer["status"] for answer in answers.values()] == ["passed"] * 5
