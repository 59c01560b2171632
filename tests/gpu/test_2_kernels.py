"""Step 2: what the audit predicts for a kernel is what happens when the kernel is run."""

import os
import re
import shutil
import sys
import venv

import pytest

from tests.gpu.commands import PROGRAMS

pytestmark = pytest.mark.gpu

KERNELS = ("for_this_gpu", "for_another_gpu", "ptx_only")
# The GPU that a rehearsal compiles for.
REHEARSAL_GPU = {"name": "H100", "capability": "9.0"}
# CUDA's error code for each cause that the audit may give.
ERRORS = {None: {0}, "arch-unsupported": {209}, "ptx-too-new": {222}, "driver-too-old": {35}}
RUN = """
import ctypes, json, sys
squares = (ctypes.c_int * 4)()
print(json.dumps({"error": ctypes.CDLL(sys.argv[1]).run(squares, 4), "squares": list(squares)}))
"""


@pytest.fixture(scope="module")
def gpu(driver_answer):
    return driver_answer.get("gpus", [REHEARSAL_GPU])[0]


@pytest.fixture(scope="module")
def nvcc():
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("nvcc") or shutil.which(f"{home}/bin/nvcc")
    if program is None:
        pytest.skip(f"there is no nvcc on PATH or in {home}")
    return program


@pytest.fixture(scope="module")
def environment(shell):
    folder = shell.folder / "kernels"
    venv.create(folder, symlinks=True)
    return folder


@pytest.fixture(scope="module")
def libraries(nvcc, gpu, shell, environment):
    """Each kernel as a library, installed as a package of its own."""
    this = int(gpu["capability"].replace(".", ""))
    known = set(map(int, re.findall(r"sm_(\d+)", shell.run(nvcc, "--list-gpu-code").stdout)))
    if this not in known:
        pytest.skip(f"{nvcc} cannot compile for sm_{this}")
    # Machine code runs only on GPUs of its own major version.
    others = [number for number in known if number // 10 != this // 10]
    another = min(others, key=lambda number: abs(number - this))
    codes = (f"sm_{this}", f"sm_{another}", f"compute_{min(known)}")

    [packages] = environment.glob("lib/python*/site-packages")
    libraries = {}
    for name, code in zip(KERNELS, codes, strict=True):
        (packages / name).mkdir()
        (packages / name / "__init__.py").touch()
        libraries[name] = packages / name / "libkernel.so"
        target = f"-gencode=arch={code.replace('sm', 'compute')},code={code}"
        flags = ("-shared", "-Xcompiler=-fPIC", target, "-o", libraries[name])
        shell.run(nvcc, *flags, PROGRAMS / "kernel.cu")
        (info := packages / f"{name}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "RECORD").write_text(f"{name}/__init__.py,,\n{name}/libkernel.so,,\n")
    return libraries


@pytest.fixture(scope="module")
def predictions(libraries, gpu, shell, environment):
    """For each kernel, the cause for which the audit fails it, or None."""
    target = ("--gpu", gpu["name"]) if gpu is REHEARSAL_GPU else ("--gpus", "device=" + gpu["uuid"])
    certificate = shell.verify("--python-path", environment, *target)
    checks = {check["name"]: check for check in certificate["checks"]}
    causes = {}
    for name in KERNELS:
        check = checks[f"{name.replace('_', '-')} kernels"]
        causes[name] = check["cause"] if check["status"] == "failed" else None
    return causes


def test_the_audit_tells_the_kernels_apart(predictions):
    assert predictions["for_another_gpu"] == "arch-unsupported"
    assert predictions["for_this_gpu"] in (None, "driver-too-old")
    assert predictions["ptx_only"] in (None, "driver-too-old", "ptx-too-new")


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_prediction_comes_true(gpus, kernel, predictions, libraries, shell):
    uncached = shell.with_env(CUDA_CACHE_DISABLE="1")
    happened = uncached.run(sys.executable, "-c", RUN, libraries[kernel]).json()
    cause = predictions[kernel]
    assert happened["error"] in ERRORS[cause], f"predicted {cause or 'success'}, got {happened}"
    assert happened["squares"] == ([0, 0, 0, 0] if cause else [0, 1, 4, 9])
