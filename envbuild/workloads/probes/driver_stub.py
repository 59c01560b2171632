"""Stubs of the driver: one that hides the real driver, and one that lets a framework import."""

import ctypes
import glob
import os
import re
import shutil
import struct
import sys
import tempfile

from . import distributions, elf, loader

MYPY = False
if MYPY:
    from typing import Any, Dict, Iterable, List, Optional

SONAME = "libcuda.so.1"

_COMPAT = "/usr/local/cuda/compat"
_COMPAT_FOLDER = re.compile(r"compat(/lib[^/]*)?$")
_STUB_ERROR = 34  # CUDA_ERROR_STUB_LIBRARY
_PAGE = 4096


def on_the_path():
    # type: () -> Dict[str, Any]
    """The files that answer to the driver's names, and any forward-compatibility driver."""
    found = [(name, loader.find(name)) for name in (SONAME, "libcuda.so", "libnvidia-ml.so.1")]
    compat_folders = {}
    for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":"):
        path = os.path.realpath(os.path.join(folder, SONAME))
        if _is_compat_driver(path):
            compat_folders[os.path.normpath(folder)] = _driver_versions([path])[0]
    compat = glob.glob(_COMPAT + "/libcuda.so.*")
    loaded = dict(found)[SONAME]
    if loaded and _is_compat_driver(loaded) and not compat_folders:
        # The image has put it in the loader's cache, as the toolkit would.
        compat.append(loaded)
    return {
        "libraries": [
            {"name": name, "path": path, "stub": _is_stub(path)} for name, path in found if path
        ],
        "compat": _driver_versions(compat),
        "compat_by_entrypoint": _driver_versions(glob.glob(_COMPAT + "/lib.real/libcuda.so.*")),
        "compat_folders": compat_folders,
    }


def _is_compat_driver(path):
    # type: (str) -> bool
    """The host's own driver has the same file name, in a folder of another name."""
    return bool(_COMPAT_FOLDER.search(os.path.dirname(path)) and _driver_versions([path]))


def _driver_versions(paths):
    # type: (Iterable[str]) -> List[str]
    """The versions in those file names that are like libcuda.so.575.57.08."""
    found = (re.search(r"/libcuda\.so\.(\d{3}(\.\d+)+)$", path) for path in paths)
    return sorted(match.group(1) for match in found if match)


def _is_stub(path):
    # type: (str) -> bool
    if os.path.basename(os.path.dirname(path)) == "stubs":
        return True
    try:
        return bool(ctypes.CDLL(path).cuInit(0) == _STUB_ERROR)
    except (OSError, AttributeError):
        return False


def load_the_images():
    # type: () -> bool
    """Where there is no driver, load the image's stub of it, if it has one, into this process.

    The stub is on no search path, so it can never hide a real driver from the user's programs.
    """
    path = os.path.join(sys.prefix, "targets/x86_64-linux/lib/stubs/libcuda.so")
    if not os.path.exists(path) or loader.find(SONAME):
        return False
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    return True


def load_for(folders):
    # type: (Iterable[str]) -> bool
    """Make a stub for the libraries in these folders, and load it into this process only."""
    functions = _functions_wanted(folders)
    if functions is None:
        return False
    folder = tempfile.mkdtemp()
    try:
        with open(os.path.join(folder, SONAME), "wb") as file:
            file.write(library(functions))
        ctypes.CDLL(file.name, ctypes.RTLD_GLOBAL)
    finally:
        shutil.rmtree(folder)
    return True


def _functions_wanted(folders):
    # type: (Iterable[str]) -> Optional[List[str]]
    """The driver's functions that the libraries call, or None if none links to the driver."""
    paths = (
        os.path.join(folder, name)
        for root in folders
        for folder, _, names in os.walk(root)
        for name in names
        if distributions.SHARED_LIBRARY.search(name)
    )
    linked = [path for path in paths if SONAME in elf.dynamic(path)["needed"]]
    symbols = set()  # type: set[str]
    for path in linked:
        with elf.opened(path) as found:
            symbols.update(found.undefined_symbols())
    return sorted(name for name in symbols if re.match(r"cu[A-Z]\w+$", name)) if linked else None


def library(functions):
    # type: (List[str]) -> bytes
    """A libcuda whose functions all answer as those of NVIDIA's stub do. No compiler is needed."""
    names, offsets = b"\0", []
    for name in [SONAME] + functions:
        offsets.append(len(names))
        names += name.encode("ascii") + b"\0"
    count = len(functions) + 1
    code = struct.pack("<BIB2x", 0xB8, _STUB_ERROR, 0xC3)  # mov eax, 34; ret
    code_at = 64 + 4 * 56
    symbols = b"\0" * 24
    for offset in offsets[1:]:
        symbols += struct.pack("<IBBHQQ", offset, 0x12, 0, 1, code_at, 6)  # a global function
    # One bucket, whose chain runs from the last symbol to the first.
    table = struct.pack("<%dI" % (count + 3), 1, count, count - 1, 0, *range(count - 1))
    symbols_at = code_at + len(code)
    table_at = symbols_at + len(symbols)
    names_at = table_at + len(table)
    dynamic_at = -(-(names_at + len(names)) // _PAGE) * _PAGE
    # DT_SONAME, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_NULL
    tags = (14, offsets[0], 4, table_at, 5, names_at, 6, symbols_at, 10, len(names), 11, 24, 0, 0)
    dynamic = struct.pack("<14Q", *tags)
    header = struct.pack(
        "<7s9xHHI8xQ12xHHH6x", elf.MAGIC + b"\2\1\1", 3, elf.X86_64, 1, 64, 64, 56, 4
    )
    # Code to load, data to load, the dynamic section, and a stack that need not be executable.
    for kind, flags, at, size in (
        (1, 5, 0, dynamic_at),
        (1, 6, dynamic_at, len(dynamic)),
        (2, 6, dynamic_at, len(dynamic)),
        (0x6474E551, 6, 0, 0),
    ):
        header += struct.pack("<IIQQQQQQ", kind, flags, at, at, at, size, size, _PAGE)
    return (header + code + symbols + table + names).ljust(dynamic_at, b"\0") + dynamic
