"""Finding libraries as the dynamic loader would find them for a framework.

When a library opens another by name, the loader tries what is loaded already, the opener's RPATH,
LD_LIBRARY_PATH, the opener's RUNPATH, and last its cache (ld.so(8)). Python is not that opener, so
the middle three are walked here.
"""

import ctypes
import os
import re
import subprocess
import sys

from . import elf

MYPY = False
if MYPY:
    from typing import List, Optional, Sequence, Set

DRIVER = ("libcuda.so", "libnvidia-")

_LOADER = "/lib64/ld-linux-x86-64.so.2"
_RTLD_NOLOAD = 4


def mapped():
    # type: () -> Set[str]
    """The real path of every file in this process."""
    with open("/proc/self/maps", "rb") as maps:
        last = {elf.native(line.split(None, 5)[-1].strip()) for line in maps}
    return {path for path in last if path.startswith("/")}


def load(soname, openers=()):
    # type: (str, Sequence[str]) -> ctypes.CDLL
    """Load a library as one of these files would. Raises OSError with the loader's words."""
    return _loaded(soname) or ctypes.CDLL(_beside(soname, openers) or soname)


def find(soname, openers=()):
    # type: (str, Sequence[str]) -> Optional[str]
    """The real path of the file that :func:`load` would take, without loading it."""
    library = _loaded(soname)
    path = path_of(library) if library else _beside(soname, openers)
    if path is None:
        listing = "\n".join(_trace(os.path.realpath(sys.executable), soname)[1])
        found = re.search(r"(?m)^%s => (/.*) \(0x" % re.escape(soname), listing)
        path = found.group(1) if found else None
    return path and os.path.realpath(path)


def path_of(library):
    # type: (ctypes.CDLL) -> str
    """glibc's handle points at a link_map, whose second field is the file's name."""
    name = ctypes.cast(library._handle, ctypes.POINTER(ctypes.c_char_p))[1]
    return os.path.realpath(elf.native(name))


def complaints(path):
    # type: (str) -> List[str]
    """What loading this file here would fail on, the driver's libraries aside."""
    status, lines = _trace(path, " ".join(_counted_on(path)))
    if status:
        last = lines[-1] if lines else "the loader cannot read it"
        # An image that was built under NVIDIA's runtime keeps an empty file for each of these.
        return [] if any("/" + name in last for name in DRIVER) else [last]
    faults = [line for line in lines if "not found" in line and not line.startswith(DRIVER)]
    # The trace runs in a process of its own, which lacks what the framework has preloaded.
    return sorted({line for line in faults if "=>" not in line or not find(line.split()[0])})


def _counted_on(path):
    # type: (str) -> List[str]
    """What is loaded here of the libraries that a file uses and does not ask for.

    Old ONNX Runtime has CUDA's struck from its list, and without them the loader aborts.
    """
    try:
        with elf.opened(path) as file:
            unasked = set(file.versioned_files()) - set(file.dynamic()["needed"])
    except (elf.Malformed, EnvironmentError):
        return []
    loaded = [(_loaded(soname), soname) for soname in sorted(unasked)]
    # The path picks the file, and the soname after it lets the loader know the file by that name.
    return [word for library, soname in loaded if library for word in (path_of(library), soname)]


def _loaded(soname):
    # type: (str) -> Optional[ctypes.CDLL]
    try:
        return ctypes.CDLL(soname, _RTLD_NOLOAD)
    except OSError:
        return None


def _beside(soname, openers):
    # type: (str, Sequence[str]) -> Optional[str]
    early, late = [], []  # type: List[str], List[str]
    for opener in openers:
        told = elf.dynamic(opener)
        text = ":".join(told["runpath"] or told["rpath"])
        for origin in ("${ORIGIN}", "$ORIGIN"):
            text = text.replace(origin, os.path.dirname(opener))
        (late if told["runpath"] else early).extend(text.split(":"))
    folders = early + os.environ.get("LD_LIBRARY_PATH", "").split(":") + late
    paths = (os.path.join(folder, soname) for folder in folders if folder)
    return next((path for path in paths if os.path.isfile(path)), None)


def _trace(path, preload=""):
    # type: (str, str) -> tuple[int, List[str]]
    """The loader's exit status and its list of files, as ldd gets them. None of their code runs."""
    env = dict(os.environ, LC_ALL="C", LD_TRACE_LOADED_OBJECTS="1", LD_PRELOAD=preload)
    ldd = subprocess.Popen(
        [_LOADER, path], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env
    )
    lines = [elf.native(line.strip()) for line in ldd.communicate()[0].splitlines()]
    return ldd.returncode, lines
