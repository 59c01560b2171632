"""Starting this machine's CUDA driver, in another process so that a broken one harms nothing."""

import os
import sys

from envbuild.nvidia.host.gpu_selection import ORDER, VISIBLE
from envbuild.util.process import capture

_PATIENCE = 60
_PROGRAM = """
import ctypes, uuid
cuda = ctypes.CDLL("libcuda.so.1")
count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for index in range(count.value):
    assert cuda.cuDeviceGet(ctypes.byref(device), index) == cuda.cuDeviceGetUuid(name, device) == 0
    print("GPU-%s" % uuid.UUID(bytes=name.raw))
"""


def fastest_first() -> list[str]:
    """The GPUs' UUIDs in CUDA's default order. Empty if the driver does not answer."""
    env = {name: value for name, value in os.environ.items() if name not in (VISIBLE, ORDER)}
    result = capture([sys.executable, "-I", "-S", "-c", _PROGRAM], env, timeout=_PATIENCE)
    return result.stdout.split() if result.returncode == 0 else []
