"""The kinds of fault that real repositories' files have shown."""

from pathlib import Path

import pytest

from envbuild.locking.sdists.source_description import describe_source
from envbuild.locking.solvers.resolvelib_solver import ResolvelibSolver
from envbuild.matrix.tables import load_matrix
from envbuild.util.errors import BadInputError, UnavailableError
from tests.support.offline import versions
from tests.support.projects import GIT, package, write_folder, write_sdist
from tests.support.wheels import Index
from tests.unit.cli.test_refusal import follow_remedy

EXTENSION = "from torch.utils.cpp_extension import CUDAExtension"
CP311 = "cp311-cp311-manylinux2014_x86_64"


def test_python_is_a_late_release_of_its_series(shelf):
    shelf.add("frames", "1.3", python=">=3.7.1", requires=["late; python_full_version>='3.7.1'"])
    for name in ("late", "own"):
        shelf.add(name, "1.0")
    lock = shelf.lock("frames", "own; python_full_version>='3.7.2'", python="3.7")
    assert {"frames", "late", "own"} <= versions(lock).keys()


def test_a_pinned_python_gets_the_newest_release_even_if_it_must_be_built(shelf):
    shelf.add("wheel", "1.0")
    shelf.add("fast", "1.0", tag=CP311, requires=["plain"])
    shelf.add("fast", "2.0", tag=CP311.replace("311", "312"))
    write_sdist(shelf.wheels, "fast", "2.0", package("fast", "2.0"))
    write_sdist(shelf.wheels, "plain", "1.0", package("plain"))
    lock = shelf.lock("fast", python="3.11")
    assert [source.file for source in lock.sdists] == ["fast-2.0.tar.gz"]
    assert "fast 2.0 has no wheel for Python 3.11" in lock.notes[0]


def test_a_proven_conflict_is_not_searched_again_by_the_slow_resolver(shelf, monkeypatch):
    monkeypatch.delattr(ResolvelibSolver, "solve")
    shelf.add("lib", "1.0")
    write_sdist(shelf.wheels, "plain", "1.0", package("plain", install_requires=["lib>=2"]))
    with pytest.raises(BadInputError, match="lib>=2"):
        shelf.lock("plain", "lib==1.0", python="3.7")


def test_the_pins_in_a_repositorys_own_script_move_like_a_files(cli, shelf):
    shelf.add("wheel", "1.0")
    shelf.add("stays", "1.0")
    shelf.add("fast", "1.0", tag="cp36-cp36m-manylinux2014_x86_64")
    for release in ("2.0", "3.0"):
        shelf.add("fast", release, tag=CP311)
    write_folder(Path("paper"), package("paper", install_requires=["fast==1.0", "stays==1.0"]))
    remedy, lock = follow_remedy(cli, "-e", "paper", "--python", "3.11", code=2)
    assert remedy["overrides"] == ["fast==2.0"]
    assert lock.requested == ("paper",)


def test_a_remedy_goes_on_to_a_cuda_that_has_a_compiler(cli, shelf):
    for name, release in (("wheel", "1.0"), ("torch", "1.13.0"), ("torch", "2.1.0")):
        shelf.add(name, release)
    for name in ("cuda-nvcc", "cuda-version", "cuda-profiler-api", "cuda-nvml-dev", "ninja"):
        shelf.add_conda(name, "12.1")
    shelf.add_conda("gxx_linux-64", "11.4")
    shelf.add_conda("sysroot_linux-64", "2.28")
    write_folder(Path("ops/raster"), package("raster", before=EXTENSION) | {"k.cu": ""})
    Path("e.yml").write_text(
        "dependencies: [python=3.7, pytorch=1.12.1, cudatoolkit=11.6, pip: [ops/raster]]"
    )
    remedy, lock = follow_remedy(cli, "-r", "e.yml")
    assert remedy["command"].endswith("--override torch==2.1.0")
    assert "--base" in remedy["note"]
    assert (lock.stack.python, lock.recipes["raster"].architectures) == ("3.8", "8.9")


@pytest.mark.parametrize(
    ("script", "cuda"),
    [
        (f"ops = os.getenv('OPS')\nif ops == 'True':\n  {EXTENSION}", "optional"),
        (f"{EXTENSION}\nif os.environ.get('OPS', '0') == '1':\n  CUDAExtension()", "optional"),
        (f"{EXTENSION}\nif os.getenv('OPS'):\n  CUDAExtension()", "optional"),
        (f"{EXTENSION}\nif os.getenv('OPS', '1') == '1':\n  CUDAExtension()", "required"),
        (f"{EXTENSION}\nif os.getenv('FORCE_CUDA') == '1':\n  CUDAExtension()", "required"),
        (f"{EXTENSION}\nif os.getenv('MORE'):\n  CUDAExtension()\nCUDAExtension()", "required"),
    ],
)
def test_kernels_that_a_variable_must_switch_on_are_not_required(script, cuda):
    assert describe_source({"setup.py": script, "k.cu": ""}, load_matrix()).cuda == cuda


def test_a_copy_can_stand_in_for_a_repository_that_is_out_of_reach(shelf, blank_machine, tmp_path):
    (blank_machine / "bin/git").symlink_to(GIT)
    shelf.add("wheel", "1.0")
    (tmp_path / "empty").mkdir()
    write_folder(Path("FOLDER"), package("tools"))
    with Index(tmp_path / "empty") as server:
        wanted = f"git+{server.url}/tools.git#egg=tools"
        with pytest.raises(UnavailableError) as caught:
            shelf.lock(wanted)
        lock = shelf.lock(wanted, overrides=[caught.value.hint.split("'")[-2]])
    assert lock.recipes["tools"].origin == "local"
