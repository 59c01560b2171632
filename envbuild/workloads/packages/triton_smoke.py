"""Compile and run a kernel with Triton. Without a GPU, it can only be compiled."""

import os
import shutil
import sysconfig

from .. import tolerances
from .shared_steps import import_kernels, report_cubin, report_result, scratch_folder

MYPY = False
if MYPY:
    from typing import Any, Dict


_SOURCE = """
import triton
import triton.language as tl

@triton.jit
def multiply_add(x, y, out):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + i, tl.load(x + i) * tl.load(y + i) + tl.load(x + i))
"""
_WARP_SIZE = 32


def compile_for(capability):
    # type: (str) -> Dict[str, Any]
    """Compile the kernel for a compute capability, such as "7.5", without a GPU."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    target = GPUTarget("cuda", int(capability.replace(".", "")), _WARP_SIZE)
    with scratch_folder() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        kernel = import_kernels(_SOURCE, folder).multiply_add
        source = ASTSource(kernel, {"x": "*fp32", "y": "*fp32", "out": "*fp32"})
        cubin = triton.compile(source, target=target).asm["cubin"]
    _require_c_compiler()
    return report_cubin("Triton", capability, cubin)


def _require_c_compiler():
    # type: () -> None
    """Raise unless Triton can build the Python extension with which it launches kernels."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise RuntimeError("Triton needs a C compiler to launch a kernel, and there is none")
    # The configured folder is wrong in a Python that was moved after it was built.
    folders = (sysconfig.get_config_var("INCLUDEPY"), sysconfig.get_path("include"))
    if not any(os.path.exists(os.path.join(folder, "Python.h")) for folder in folders):
        raise RuntimeError("Triton needs Python.h to launch a kernel, and it is not installed")


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check the kernel's result. Triton takes its device and its arrays from torch."""
    import torch

    from ..reference import check_close
    from .problems import multiply_add_problem

    x, y, expected = multiply_add_problem()
    out = torch.zeros(len(x), device="cuda")
    with scratch_folder() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        # Triton's interpreter would run the kernel on the CPU.
        os.environ.pop("TRITON_INTERPRET", None)
        kernel = import_kernels(_SOURCE, folder).multiply_add
        grid = (len(x) // 128,)
        kernel[grid](torch.tensor(x, device="cuda"), torch.tensor(y, device="cuda"), out)
    error = check_close("the output", out.cpu(), expected, tolerances.FLOAT32)
    return report_result(device, out.is_cuda, "a compiled kernel", error)
