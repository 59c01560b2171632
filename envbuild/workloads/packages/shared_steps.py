"""Provide the steps that the workloads of several packages share."""

import contextlib
import importlib
import os
import shutil
import sys
import tempfile

from .. import tolerances
from ..adapter import Adapter
from ..probes import binaries, elf, loader
from ..workload_report import report_success

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, Iterator, Tuple


def report_result(device, used_gpu, description, error):
    # type: (str, bool, str, float) -> Dict[str, Any]
    """Return the report of a workload whose result was right, or raise if it used another device.

    ``used_gpu`` is whether the package says that it computed the result on a GPU.
    """
    adapter = Adapter(device)
    adapter.record_device(used_gpu)
    return report_success(adapter, description, error)


def check_attention(attend, device):
    # type: (Callable[..., Any], str) -> Dict[str, Any]
    """Check a function of queries, keys and values, which are torch's tensors on the GPU."""
    import torch

    from ..reference import check_close
    from .problems import attention_problem

    queries, keys, values, expected = attention_problem()
    output = attend(*[torch.tensor(array, device="cuda") for array in (queries, keys, values)])
    error = check_close("the output", output.cpu(), expected, tolerances.FLOAT16)
    return report_result(device, output.is_cuda, "float16 attention", error)


def report_cubin(compiler, capability, cubin):
    # type: (str, str, bytes) -> Dict[str, Any]
    """Return the report of a compilation, or raise if its output is not machine code."""
    architecture = sm_name(capability)
    if not cubin.startswith(elf.MAGIC):
        raise RuntimeError("%s produced no cubin for %s" % (compiler, architecture))
    return {"summary": "%s compiled a kernel for %s" % (compiler, architecture)}


def sm_name(capability):
    # type: (str) -> str
    """Return the compilers' name for a compute capability: "sm_75" for "7.5"."""
    return "sm_" + capability.replace(".", "")


@contextlib.contextmanager
def scratch_folder():
    # type: () -> Iterator[str]
    """Create a temporary folder, and remove it afterwards."""
    folder = tempfile.mkdtemp(prefix="envbuild-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def import_kernels(source, folder):
    # type: (str, str) -> Any
    """Write Python source to a file in ``folder``, and import it.

    Compilers of Python kernels read the kernel's source from its file.
    """
    with open(os.path.join(folder, "envbuild_kernels.py"), "w") as file:
        file.write(source)
    sys.path.insert(0, folder)
    return importlib.import_module("envbuild_kernels")


def has_loaded_gpu_code(file_prefixes):
    # type: (Tuple[str, ...]) -> bool
    """Return whether this process has loaded a library with GPU kernels and one of these names."""
    paths = [
        path
        for path in loader.list_mapped_files()
        if os.path.basename(path).startswith(file_prefixes)
    ]
    return bool(binaries.read_gpu_libraries(paths))
