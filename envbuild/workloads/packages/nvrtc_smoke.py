"""Compile a kernel with NVRTC, and launch it through the driver if there is a GPU."""

import ctypes
import os

from .. import cuda
from ..frameworks import nvrtc
from ..probes import package_files
from . import cuda_kernel
from .shared_steps import report_cubin, sm_name

MYPY = False
if MYPY:
    from typing import Any, Dict


def compile_for(capability):
    # type: (str) -> Dict[str, Any]
    """Compile the kernel for a compute capability, such as "7.5", without a GPU."""
    return report_cubin("NVRTC", capability, _compile(capability))


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check the kernel's result."""
    cubin = _compile(cuda.query_current_gpu()["capability"])
    gpu = ctypes.c_int()
    context, module, kernel, on_gpu = [ctypes.c_void_p() for _ in range(4)]
    values = (ctypes.c_float * cuda_kernel.THREADS)()
    size = ctypes.c_size_t(ctypes.sizeof(values))

    cuda.call_driver("cuDeviceGet", ctypes.byref(gpu), 0)
    cuda.call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu)
    cuda.call_driver("cuCtxSetCurrent", context)
    cuda.call_driver("cuModuleLoadData", ctypes.byref(module), cubin)
    cuda.call_driver("cuModuleGetFunction", ctypes.byref(kernel), module, b"roots")
    cuda.call_driver("cuMemAlloc_v2", ctypes.byref(on_gpu), size)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(on_gpu))
    # One block of threads, with no shared memory, on the default stream.
    threads = cuda_kernel.THREADS
    cuda.call_driver("cuLaunchKernel", kernel, 1, 1, 1, threads, 1, 1, 0, None, arguments, None)
    cuda.call_driver("cuMemcpyDtoH_v2", values, on_gpu, size)
    return cuda_kernel.check_output(list(values), device, "a kernel from NVRTC")


def _compile(capability):
    # type: (str) -> bytes
    installed = package_files.find_library_owners()
    paths = sorted(path for path in installed if os.path.basename(path).startswith("libnvrtc.so."))
    if not paths:
        raise RuntimeError("no installed package has libnvrtc.so")
    return nvrtc.compile_kernel(paths[-1], cuda_kernel.SOURCE, ["-arch=" + sm_name(capability)])
