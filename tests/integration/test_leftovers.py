"""What an interrupted build or a full disk leaves, and what is said of it."""

import sys
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.faults import mounted
from tests.support.marks import large
from tests.support.plans import eventually
from tests.support.user import new_user

BUILD = """
import signal, sys
from pathlib import Path
from envbuild import Progress, Sources, find_engine
from envbuild.engines.build_spec import BuildSpec
signal.signal(signal.SIGTERM, signal.default_int_handler)
with find_engine() as engine:
    spec = BuildSpec(Path(sys.argv[1]), "localhost/ebtest-cut:1", {}, {}, host_network=True)
    list(engine.build(spec, Sources.discover(), Progress()))
"""
SOLVE = """
from envbuild import Sources, UnavailableError
from envbuild.indexes.conda_forge import solve_conda_packages
from envbuild.indexes.conda_solver import CondaSolver
from envbuild.model.image_system import ImageSystem
from envbuild.model.platform import LINUX_AMD64
try:
    with CondaSolver(Sources.discover(), ImageSystem(LINUX_AMD64, "2.36")) as solver:
        solve_conda_packages(["python 3.12.*"], solver)
except UnavailableError as error:
    print(error.message)
"""


@pytest.mark.parametrize("ending", ["terminate", pytest.param("kill", marks=large)])
def test_a_build_that_ends_while_it_stores_a_layer_leaves_no_copy(embedded, tmp_path, ending):
    base = embedded("base").stdout.strip()
    step = f"RUN head -c 200M /dev/zero > /{uuid.uuid4()}"
    (tmp_path / "Dockerfile").write_text(f"FROM {base}\n{step}\n")
    temporary = Path(embedded.env["ENVBUILD_HOME"], "data/engine/tmp")
    # The test of a Podman on PATH borrows this engine, and keeps a folder here.
    folders_of_other_tests = set(temporary.glob("envbuild-*"))
    with replace(embedded, program=(sys.executable, "-c", BUILD)).start(tmp_path) as process:
        eventually(lambda: any(temporary.glob("container_images_*/*")), process)
        getattr(process, ending)()
        process.communicate()
    if ending == "kill":
        embedded("prune")
    leftovers = set(temporary.iterdir()) - folders_of_other_tests
    assert [path.name for path in leftovers if "cache" not in path.name] == []


def test_a_full_disk_is_not_blamed_on_conda_forge(tmp_path):
    with mounted(tmp_path / "disk", "size=1m") as disk:
        said = new_user(tmp_path, "auto", ENVBUILD_HOME=str(disk)).run(sys.executable, "-c", SOLVE)
    assert said.stdout.startswith("The disk is full: ")
