"""Ask the CUDA driver for its GPUs, and select the one that the workloads use."""

import ctypes
import os

from .isolation import QUICK_TIME_LIMIT, run_isolated

MYPY = False
if MYPY:
    from typing import Any, Dict, Optional

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
DEFAULT_CAPABILITY = "7.5"

# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
_NAME_BUFFER_BYTES = 256
_VERSION_BUFFER_BYTES = 80

# select_gpu stores two values here: ``index``, the selected GPU's index, and ``visible``, the value
# that CUDA_VISIBLE_DEVICES had before the selection.
_selection = {}  # type: Dict[str, Any]


def call_driver(function_name, *arguments):
    # type: (str, Any) -> None
    """Call a function of the CUDA driver API, and raise if it returns an error."""
    error_code = getattr(ctypes.CDLL("libcuda.so.1"), function_name)(*arguments)
    if error_code != 0:
        raise RuntimeError("%s failed with CUDA error %d" % (function_name, error_code))


def query_devices():
    # type: () -> Dict[str, Any]
    """Return the GPUs that this process sees, and the driver's version. Raise if it sees no GPU."""
    count = ctypes.c_int()
    call_driver("cuInit", 0)
    call_driver("cuDeviceGetCount", ctypes.byref(count))
    gpus = []
    for index in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        name = ctypes.create_string_buffer(_NAME_BUFFER_BYTES)
        call_driver("cuDeviceGet", ctypes.byref(device), index)
        call_driver("cuDeviceGetName", name, len(name), device)
        call_driver("cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, device)
        call_driver("cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, device)
        capability = "%d.%d" % (major.value, minor.value)
        gpus.append({"name": name.value.decode("utf-8", "replace"), "capability": capability})
    if not gpus:
        raise RuntimeError("the driver shows no GPU")
    return {"devices": gpus, "driver": _query_driver_version()}


def _query_driver_version():
    # type: () -> Optional[str]
    """Return the driver's version from NVML, the library that nvidia-smi uses."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    version = ctypes.create_string_buffer(_VERSION_BUFFER_BYTES)
    if nvml.nvmlInit_v2() != 0 or nvml.nvmlSystemGetDriverVersion(version, len(version)) != 0:
        return None
    return version.value.decode("ascii", "replace")


def query_current_gpu():
    # type: () -> Dict[str, str]
    """Return the name and capability of the first visible GPU, which every adapter uses."""
    return dict(query_devices()["devices"][0])


def choose_capability(default=DEFAULT_CAPABILITY):
    # type: (str) -> str
    """Return the compute capability to compile for when envbuild has not named any.

    This is the first GPU's capability, or ``default`` if there is no GPU.
    """
    result = run_isolated(query_devices, QUICK_TIME_LIMIT)
    if result["status"] == "passed":
        return str(result["facts"]["devices"][0]["capability"])
    return default


def select_gpu(index):
    # type: (int) -> None
    """Hide every GPU except the one at this index in the list of ``query_devices``."""
    visible = os.environ.get(VISIBLE_DEVICES)
    _selection.update(index=index, visible=visible)
    os.environ[VISIBLE_DEVICES] = _visible_devices_entry(visible, index)


def find_peers():
    # type: () -> Dict[str, Any]
    """List the GPUs that are the same model as the selected GPU.

    The result has two keys. ``name`` is the model's name. ``peers`` lists the value of
    CUDA_VISIBLE_DEVICES that selects each GPU, starting with the selected GPU.

    This function makes the GPUs that ``select_gpu`` hid visible again. It works only in a process
    that has not used the driver yet.
    """
    visible = _selection.get("visible", os.environ.get(VISIBLE_DEVICES))
    selected_index = _selection.get("index", 0)
    if visible is None:
        os.environ.pop(VISIBLE_DEVICES, None)
    else:
        os.environ[VISIBLE_DEVICES] = visible

    gpus = query_devices()["devices"]
    selected = gpus[selected_index]
    indexes = [selected_index]
    for index, gpu in enumerate(gpus):
        if gpu == selected and index != selected_index:
            indexes.append(index)
    entries = [_visible_devices_entry(visible, index) for index in indexes]
    return {"name": selected["name"], "peers": entries}


def _visible_devices_entry(visible, index):
    # type: (Optional[str], int) -> str
    """Return the value of CUDA_VISIBLE_DEVICES that selects only the visible GPU at ``index``.

    ``visible`` is the variable's value, or None if it is unset. For example, "2,5" and index 1 give
    "5".
    """
    if visible is None:
        return str(index)
    # An index beyond the list gives an empty entry, which hides every GPU.
    return "".join(visible.split(",")[index : index + 1])
