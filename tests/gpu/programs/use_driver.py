"""List the GPUs (``list``), or also run a kernel on each (``compute``), and print that as JSON.

This needs only the driver: no CUDA runtime, no framework and no envbuild.
"""

import ctypes
import json
import sys
import uuid
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

THREADS = 8
_MAJOR_ATTRIBUTE, _MINOR_ATTRIBUTE = 75, 76
# Each thread stores the square of its index. The driver compiles this with its own libraries.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry square(.param .u64 output)
{
    .reg .u32 %index, %value;
    .reg .u64 %address, %offset;
    ld.param.u64 %address, [output];
    cvta.to.global.u64 %address, %address;
    mov.u32 %index, %tid.x;
    mul.lo.u32 %value, %index, %index;
    mul.wide.u32 %offset, %index, 4;
    add.u64 %address, %address, %offset;
    st.global.u32 [%address], %value;
    ret;
}
"""


def call(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    if status:
        raise OSError(f"{name} returned error {status}")


def describe(device):
    name, identifier = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    major, minor = c_int(), c_int()
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetUuid", identifier, device)
    call("cuDeviceGetAttribute", byref(major), _MAJOR_ATTRIBUTE, device)
    call("cuDeviceGetAttribute", byref(minor), _MINOR_ATTRIBUTE, device)
    return {
        "name": name.value.decode(),
        "capability": f"{major.value}.{minor.value}",
        "uuid": f"GPU-{uuid.UUID(bytes=identifier.raw)}",
    }


def compute_squares(device):
    context, module, kernel, memory = c_void_p(), c_void_p(), c_void_p(), c_uint64()
    squares = (c_int * THREADS)()
    size = c_size_t(ctypes.sizeof(squares))
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", byref(module), PTX)
    call("cuModuleGetFunction", byref(kernel), module, b"square")
    call("cuMemAlloc_v2", byref(memory), size)
    parameters = (c_void_p * 1)(ctypes.addressof(memory))
    call("cuLaunchKernel", kernel, 1, 1, 1, THREADS, 1, 1, 0, None, parameters, None)
    call("cuMemcpyDtoH_v2", squares, memory, size)
    return list(squares)


def use_driver(action):
    count = c_int()
    call("cuInit", 0)
    call("cuDeviceGetCount", byref(count))
    devices = [c_int() for _ in range(count.value)]
    for index, device in enumerate(devices):
        call("cuDeviceGet", byref(device), index)
    answer = {"gpus": [describe(device) for device in devices]}
    if action == "compute":
        answer["squares"] = [compute_squares(device) for device in devices]
    return answer


if __name__ == "__main__":
    try:
        print(json.dumps(use_driver(sys.argv[1])))
    except (OSError, AttributeError) as error:
        print(json.dumps({"error": str(error)}))
