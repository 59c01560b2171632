"""The CUDA driver, and the GPUs that it shows."""

import ctypes
import os

MYPY = False
if MYPY:
    from typing import Any, Dict, Optional

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# Set by use_only: the chosen GPU's index, and the variable's value before.
_choice = {}  # type: Dict[str, Any]


def devices():
    # type: () -> Dict[str, Any]
    """The GPUs that the driver offers this process. Raises where there is none."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(function, *arguments):
        # type: (str, Any) -> None
        code = getattr(driver, function)(*arguments)
        if code != 0:
            raise RuntimeError("%s failed with CUDA error %d" % (function, code))

    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    found = []
    for index in range(count.value):
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDeviceGetName", name, len(name), device)
        # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
        call("cuDeviceGetAttribute", ctypes.byref(major), 75, device)
        call("cuDeviceGetAttribute", ctypes.byref(minor), 76, device)
        capability = "%d.%d" % (major.value, minor.value)
        found.append({"name": name.value.decode("utf-8", "replace"), "capability": capability})
    if not found:
        raise RuntimeError("the driver shows no GPU")
    return {"devices": found, "driver": _driver_version()}


def _driver_version():
    # type: () -> Optional[str]
    """The number that nvidia-smi prints, from the library that it asks."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    text = ctypes.create_string_buffer(80)
    if nvml.nvmlInit_v2() != 0 or nvml.nvmlSystemGetDriverVersion(text, len(text)) != 0:
        return None
    return text.value.decode("ascii", "replace")


def working_gpu():
    # type: () -> Dict[str, str]
    """Every adapter works on the first GPU that its process can see."""
    return dict(devices()["devices"][0])


def use_only(index):
    # type: (int) -> None
    """Hide every GPU but this one of those that ``devices`` lists, so that it does the work.

    ``peers`` can still find the others.
    """
    visible = os.environ.get(_VISIBLE)
    _choice.update(index=index, visible=visible)
    os.environ[_VISIBLE] = _entry(visible, index)


def peers():
    # type: () -> Dict[str, Any]
    """The chosen GPU's name, and CUDA_VISIBLE_DEVICES entries for it and then for its like.

    This undoes ``use_only``, and needs a process that has not yet used the driver.
    """
    visible, chosen = _choice.get("visible", os.environ.get(_VISIBLE)), _choice.get("index", 0)
    if visible is None:
        os.environ.pop(_VISIBLE, None)
    else:
        os.environ[_VISIBLE] = visible
    found = devices()["devices"]
    others = [index for index, gpu in enumerate(found) if gpu == found[chosen] and index != chosen]
    entries = [_entry(visible, index) for index in [chosen] + others]
    return {"name": found[chosen]["name"], "peers": entries}


def _entry(visible, index):
    # type: (Optional[str], int) -> str
    """What stands for the GPU at this index in CUDA_VISIBLE_DEVICES, given its present value."""
    return str(index) if visible is None else "".join(visible.split(",")[index : index + 1])
