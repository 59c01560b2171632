"""Compile and run a kernel with numba-cuda. Without a GPU, it can only be compiled."""

from .. import tolerances
from .shared_steps import import_kernels, report_result, scratch_folder, sm_name

MYPY = False
if MYPY:
    from typing import Any, Dict


_SOURCE = """
from numba import cuda

def multiply_add(x, y, out):
    i = cuda.grid(1)
    out[i] = x[i] * y[i] + x[i]
"""
_SIGNATURE = "void(float32[::1], float32[::1], float32[::1])"


def compile_for(capability):
    # type: (str) -> Dict[str, Any]
    """Compile the kernel to PTX for a compute capability, such as "7.5", without a GPU."""
    from numba import cuda

    major, minor = capability.split(".")
    with scratch_folder() as folder:
        kernel = import_kernels(_SOURCE, folder).multiply_add
        ptx, _ = cuda.compile_ptx(kernel, _SIGNATURE, cc=(int(major), int(minor)))
    if ".target sm_" not in ptx:
        raise RuntimeError("NVVM produced no PTX for " + sm_name(capability))
    return {"summary": "NVVM compiled a kernel to PTX for " + sm_name(capability)}


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check the kernel's result."""
    from numba import cuda

    from ..reference import check_close
    from .problems import multiply_add_problem

    x, y, expected = multiply_add_problem()
    out = cuda.device_array_like(x)
    with scratch_folder() as folder:
        kernel = cuda.jit(import_kernels(_SOURCE, folder).multiply_add)
        kernel[len(x) // 128, 128](cuda.to_device(x), cuda.to_device(y), out)
    error = check_close("the output", out.copy_to_host(), expected, tolerances.FLOAT32)
    # Numba's simulator, which runs kernels on the CPU, has arrays without this attribute.
    used_gpu = hasattr(out, "__cuda_array_interface__")
    return report_result(device, used_gpu, "a compiled kernel", error)
