"""Wheels with GPU code for any architecture, made without nvcc.

The libraries have real ELF and fat binary headers, but cannot be loaded.
"""

import random
import struct

from envbuild.nvidia.kernels import parse_kernel

LINUX_TAG = "py3-none-manylinux_2_17_x86_64"
_SUFFIX_FLAGS = {"": 0, "a": 0x100000, "f": 0x200000}


def noise(size):
    """Bytes that do not compress, the same every time."""
    return random.Random(size).randbytes(size)


def fat_binary(targets, ptx="8.0", code_size=64):
    """The kernels of one source file. ``targets`` is like "sm_80 compute_90"."""
    body = b""
    for target in map(parse_kernel, targets.split()):
        major, minor = map(int, ptx.split(".")) if target.ptx else (1, 7)
        number = target.capability[0] * 10 + target.capability[1]
        flags = 0x11 | _SUFFIX_FLAGS[target.suffix]
        kind = 1 if target.ptx else 2
        fields = (kind, 0x101, 64, code_size, minor, major, number, flags)
        body += struct.pack("<HHIQ8xHHI8xQ16x", *fields) + noise(code_size)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def cuda_library(
    targets, *, ptx="8.0", needs=("libcudart.so.12",), opens=(), code_size=64, before=0, after=0
):
    """A library laid out as GNU's linker does it.

    ``targets`` is a string, or a list with one for each source file. ``needs`` are linked and
    ``opens`` are named for dlopen. ``before`` and ``after`` are sizes of data around the kernels.
    """
    files = [targets] if isinstance(targets, str) else targets
    symbols = ["__cudaRegisterFatBinary"] if files else []
    strings = "\0".join(["", *symbols, *needs, "GLIBC_2.2.5", ""]).encode()
    needed = [struct.pack("<QQ", 1, strings.index(f"\0{name}\0".encode()) + 1) for name in needs]
    sections = {
        ".dynstr": strings,
        ".rodata": "\0".join(["", *opens, ""]).encode() + noise(before),
        ".nv_fatbin": b"".join(fat_binary(file, ptx, code_size) for file in files),
        ".eh_frame_hdr": bytes(8),
        ".dynamic": b"".join(needed) + bytes(16),
        ".data": noise(after),
    }
    names = "\0".join(["", *sections, ".shstrtab", ""]).encode()
    sections[".shstrtab"] = names
    offset, offsets, table = 64 + 2 * 56, {}, bytes(64)
    for name, content in sections.items():
        offsets[name] = offset
        name_offset = names.index(f"\0{name}\0".encode()) + 1
        table += struct.pack("<II16xQQ24x", name_offset, 1, offset, len(content))
        offset += len(content)
    count = len(sections)
    fields = (b"\x7fELF\2\1\1", 3, 62, 64, offset, 56, 2, 64, count + 1, count)
    header = struct.pack("<16sHH12xQQ6xHHHHH", *fields)
    header += struct.pack("<I4xQ16xQ16x", 1, 0, offsets[".shstrtab"])
    header += struct.pack("<I4xQ16xQ16x", 0x6474E550, offsets[".eh_frame_hdr"], 8)
    return header + b"".join(sections.values()) + table


def add_cuda_wheel(
    index, name, version, targets, *, padding=0, requires=(), file="libkernels.so", **library
):
    """Put a wheel with one CUDA library on a ``RangedIndex``. ``padding`` is the size of data."""
    stem = name.replace("-", "_")
    info = f"{stem}-{version}.dist-info"
    members = {
        f"{stem}/__init__.py": "",
        f"{stem}/{file}": cuda_library(targets, after=padding, **library),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {LINUX_TAG}\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*members, f"{info}/METADATA"])
    index.add(name, version, tags=[LINUX_TAG], requires=requires, members=members)
