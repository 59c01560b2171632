"""The order in which the workloads' modules import each other, and NumPy."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

from envbuild import workloads

ROOT = Path(workloads.__path__[0])


def imported_files(path):
    """The workloads' files that a file imports, also inside functions and only for types."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            origin = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            candidates = [origin, *(origin / alias.name for alias in node.names)]
            files = [candidate.with_suffix(".py") for candidate in candidates]
            yield from (file for file in files if file.is_file())


def test_no_modules_import_each_other_in_a_circle():
    graph = {path: set(imported_files(path)) for path in ROOT.rglob("*.py")}
    # This raises if there is a circle.
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index(ROOT / "adapter.py") < order.index(ROOT / "jobs.py")


def test_numpy_is_not_imported_before_a_job_starts():
    frameworks = [f"frameworks.{path.stem}" for path in ROOT.glob("frameworks/*_smoke.py")]
    imports = [f"import envbuild.workloads.{name}" for name in ["command_line", *frameworks]]
    script = "\n".join([*imports, "import sys", "print('numpy' in sys.modules)"])
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
