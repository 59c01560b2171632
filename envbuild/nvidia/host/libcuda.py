"""Query this machine's libcuda, in a child process in case a broken driver crashes it."""

import os
import sys

from envbuild.nvidia.host.gpu_selection import DEVICE_ORDER_VARIABLE, VISIBLE_DEVICES_VARIABLE
from envbuild.util.process import run_captured

_TIMEOUT_SECONDS = 60
_PRINT_UUIDS = """
import ctypes, uuid
cuda = ctypes.CDLL("libcuda.so.1")
count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for index in range(count.value):
    assert cuda.cuDeviceGet(ctypes.byref(device), index) == cuda.cuDeviceGetUuid(name, device) == 0
    print("GPU-%s" % uuid.UUID(bytes=name.raw))
"""


def uuids_fastest_first() -> list[str]:
    """Return the GPUs' UUIDs in CUDA's default order, or nothing if the driver does not answer."""
    env = dict(os.environ)
    env.pop(VISIBLE_DEVICES_VARIABLE, None)
    env.pop(DEVICE_ORDER_VARIABLE, None)
    result = run_captured(
        [sys.executable, "-I", "-S", "-c", _PRINT_UUIDS], env, timeout=_TIMEOUT_SECONDS
    )
    return result.stdout.split() if result.returncode == 0 else []
