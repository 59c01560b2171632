"""Compiling with NVRTC, which needs no driver."""

import ctypes

MYPY = False
if MYPY:
    from typing import List


def compile_kernel(soname, source, options, product="CUBIN"):
    # type: (str, str, List[str], str) -> bytes
    """The cubin, or else the PTX, that this NVRTC makes of the source."""
    nvrtc, program, size = ctypes.CDLL(soname), ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"smoke.cu", 0, None, None)
    flags = (ctypes.c_char_p * len(options))(*[option.encode() for option in options])
    failed = nvrtc.nvrtcCompileProgram(program, len(options), flags)
    getter = "nvrtcGetProgramLog" if failed else "nvrtcGet" + product
    getattr(nvrtc, getter + "Size")(program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, getter)(program, content)
    if failed:
        raise RuntimeError("NVRTC: " + content.value.decode("utf-8", "replace"))
    return content.raw
