"""Compile a kernel with NVRTC, NVIDIA's run-time compiler library, which needs no driver."""

import ctypes

MYPY = False
if MYPY:
    from typing import List


def compile_kernel(soname, source, options, output_kind="CUBIN"):
    # type: (str, str, List[str], str) -> bytes
    """Compile CUDA source with the NVRTC library named ``soname``, and return the compiled code.

    ``options`` are NVRTC's command-line options. ``output_kind`` is "CUBIN" for machine code, or
    "PTX".
    """
    nvrtc = ctypes.CDLL(soname)
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"smoke.cu", 0, None, None)
    encoded_options = [option.encode() for option in options]
    option_array = (ctypes.c_char_p * len(options))(*encoded_options)
    if nvrtc.nvrtcCompileProgram(program, len(options), option_array) != 0:
        log = _read_output(nvrtc, program, "ProgramLog").rstrip(b"\0")
        raise RuntimeError("NVRTC: " + log.decode("utf-8", "replace"))
    return _read_output(nvrtc, program, output_kind)


def _read_output(nvrtc, program, kind):
    # type: (ctypes.CDLL, ctypes.c_void_p, str) -> bytes
    """Return one output of an NVRTC program. ``kind`` is "CUBIN", "PTX" or "ProgramLog"."""
    size = ctypes.c_size_t()
    getattr(nvrtc, "nvrtcGet%sSize" % kind)(program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, "nvrtcGet" + kind)(program, content)
    return content.raw
