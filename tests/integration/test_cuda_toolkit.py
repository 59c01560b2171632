"""CUDA without a framework, on a real engine: the C++ guide, and a CMake package from source."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from envbuild.workloads.probes.binaries import read_binary
from tests.integration.test_tutorial import STEP, expected_exit_code, missing_lines
from tests.support.marks import large
from tests.support.projects import write_folder
from tests.support.user import failures, statuses

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs/guides/cuda-cpp.md"
EXAMPLE = ROOT / "examples/cuda-cpp"
PYPROJECT = """[build-system]
requires = ["scikit-build-core"]
build-backend = "scikit_build_core.build"
[project]
name = "squares"
version = "1.0"
"""
LOADER = "import ctypes, os\nctypes.CDLL(os.path.dirname(__file__) + '/libkernels.so')\n"


def test_the_guide_shows_the_examples_own_file():
    assert (EXAMPLE / "CMakeLists.txt").read_text() in GUIDE.read_text()


@large
@pytest.mark.timeout(3600)
def test_the_guides_commands_compile_for_the_target(no_gpu, docker, tmp_path):
    reader = replace(docker, folder=shutil.copytree(EXAMPLE, tmp_path / "project"))
    define_envbuild = f'envbuild() {{ {shlex.join(reader.program)} "$@"; }}\n'
    for commands, shown in STEP.findall(GUIDE.read_text()):
        code = expected_exit_code(commands)
        result = reader.run("bash", "-ec", define_envbuild + commands, code=code)
        assert missing_lines(shown, result.stdout + result.stderr) == []
    for output in ("build/libkernels.so", "squares"):
        targets = read_binary(str(reader.folder / output))["targets"]
        assert set(targets) == {"sm_89", "compute_89"}
    started = reader("run", "cuda-dev", "--", "build/squares", code=127)
    assert "libcuda.so.1: cannot open shared object file" in started.stderr


@large
@pytest.mark.timeout(3600)
def test_a_cmake_package_is_built_with_cuda_and_ships_without_nvcc(no_gpu, docker, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "squares")
    cmake = (folder / "CMakeLists.txt").read_text()
    files = {"pyproject.toml": PYPROJECT, "squares/__init__.py": LOADER}
    files["CMakeLists.txt"] = f"{cmake}install(TARGETS kernels DESTINATION squares)\n"
    write_folder(folder, files)
    made = docker.json("make", folder, "--gpu", "RTX 4090", "--driver", "560", "--python", "3.12")
    assert statuses(made)["squares kernels"] == statuses(made)["import squares"] == "passed"
    image = made["image"]["ref"]
    assert docker.python(image, "import shutil; print(shutil.which('nvcc'))") == "None"
    refused = docker.json("verify", image, "--gpu", "T4", code=1)
    assert failures(refused) == {"squares kernels": "arch-unsupported"}
