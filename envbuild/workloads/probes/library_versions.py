"""Ask a loaded CUDA library for its version, without a driver or a GPU."""

import ctypes

MYPY = False
if MYPY:
    from typing import Optional

# CUDA's libraryPropertyType: MAJOR_VERSION, MINOR_VERSION and PATCH_LEVEL.
_VERSION_PROPERTIES = (0, 1, 2)


def query_version(name, library):
    # type: (str, ctypes.CDLL) -> Optional[str]
    """Ask a loaded CUDA library for its version, or return None if it does not report one.

    ``name`` is the library's short name, such as "cublas". The version has two or three parts.
    """
    number = ctypes.c_int()
    if name == "cudart":
        if library.cudaRuntimeGetVersion(ctypes.byref(number)) != 0:
            return None
        # 12060 means 12.6.
        return "%d.%d" % (number.value // 1000, number.value % 1000 // 10)
    if name == "cudnn":
        return format_cudnn_version(library.cudnnGetVersion())
    if name == "nccl":
        library.ncclGetVersion(ctypes.byref(number))
        return _format_version_number(number.value)
    if name in ("nvrtc", "nvJitLink"):
        major, minor = ctypes.c_int(), ctypes.c_int()
        get_version = getattr(library, name + "Version", None)
        if get_version is None or get_version(ctypes.byref(major), ctypes.byref(minor)) != 0:
            return None
        return "%d.%d" % (major.value, minor.value)

    # The libraries of CUDA 7.5 do not have this function.
    get_property = getattr(library, name + "GetProperty", None)
    if get_property is None:
        return None
    parts = []
    for version_property in _VERSION_PROPERTIES:
        if get_property(version_property, ctypes.byref(number)) != 0:
            return None
        parts.append(str(number.value))
    return ".".join(parts)


def query_cuda_major_of_cudnn(library):
    # type: (ctypes.CDLL) -> Optional[str]
    """Ask a loaded cuDNN which major CUDA version it was built for.

    The library must be asked, because its file name is the same for every CUDA version.
    """
    if not hasattr(library, "cudnnGetCudartVersion"):
        return None
    number = library.cudnnGetCudartVersion()
    return str(number // 1000) if number > 0 else None


def format_cudnn_version(number):
    # type: (Optional[int]) -> Optional[str]
    """Convert cuDNN's version number, such as 91002, to text, such as "9.10.2"."""
    return _format_version_number(number) if number else None


def _format_version_number(number):
    # type: (int) -> str
    # The minor version has two digits from cuDNN 9 and NCCL 2.9 on, and one digit before.
    major_unit = 10000 if number >= 10000 else 1000
    major, rest = divmod(number, major_unit)
    minor, patch = divmod(rest, 100)
    return "%d.%d.%d" % (major, minor, patch)
