"""Compile and run a kernel with NVIDIA Warp."""

import glob
import os

from .. import tolerances
from .shared_steps import import_kernels, report_cubin, report_result, scratch_folder

MYPY = False
if MYPY:
    from typing import Any, Dict


_SOURCE = """
import warp as wp

@wp.kernel
def multiply_add(x: wp.array(dtype=float), y: wp.array(dtype=float), out: wp.array(dtype=float)):
    i = wp.tid()
    out[i] = x[i] * y[i] + x[i]
"""


def compile_for(capability):
    # type: (str) -> Dict[str, Any]
    """Compile the kernel for a compute capability, such as "7.5", without a GPU."""
    import warp

    architecture = int(capability.replace(".", ""))
    with scratch_folder() as folder:
        module = _import_kernel(folder)
        warp.compile_aot_module(module, arch=architecture, module_dir=folder, use_ptx=False)
        cubin = b""
        for path in glob.glob(os.path.join(folder, "*.cubin")):
            with open(path, "rb") as file:
                cubin = file.read()
    return report_cubin("Warp", capability, cubin)


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check the kernel's result."""
    import warp

    from ..reference import check_close
    from .problems import multiply_add_problem

    x, y, expected = multiply_add_problem()
    place = "cuda" if device == "gpu" else "cpu"
    with scratch_folder() as folder:
        kernel = _import_kernel(folder).multiply_add
        arrays = [warp.array(values, dtype=float, device=place) for values in (x, y, x * 0)]
        warp.launch(kernel, dim=len(x), inputs=arrays, device=place)
    out = arrays[-1]
    error = check_close("the output", out.numpy(), expected, tolerances.FLOAT32)
    return report_result(device, out.device.is_cuda, "a compiled kernel", error)


def _import_kernel(folder):
    # type: (str) -> Any
    import warp

    warp.config.kernel_cache_dir = folder
    warp.init()
    return import_kernels(_SOURCE, folder)
