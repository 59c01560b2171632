"""The CUDA libraries that a package's GPU binaries need, and the files that would answer."""

import os
import re

from . import binaries, cudnn_parts, distributions, elf, loader

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Optional, Sequence, Set

_NVIDIA_LIBRARY = re.compile(r"lib(cu|nv|nccl|npp)")
# A name that is passed to dlopen. NCCL is left out, since it is opened only for several GPUs.
_NAME_IN_TEXT = re.compile(b"lib(?:cu|nvrtc)[A-Za-z_]*\\.so\\.[0-9][0-9.]*(?=\0)")


def gpu_binaries_by_package(skipped):
    # type: (Sequence[str]) -> Dict[str, List[str]]
    """The paths of each package's libraries and programs that hold device code."""
    owners = {path: records[0][0] for path, records in distributions.owners().items()}
    paths = [path for path, name in owners.items() if name not in skipped and os.path.isfile(path)]
    found = {}  # type: Dict[str, List[str]]
    for binary in binaries.with_kernels(sorted(paths)):
        found.setdefault(owners[binary["path"]], []).append(binary["path"])
    for program in binaries.programs_with_kernels():
        if program["package"] not in skipped:
            found.setdefault(program["package"], []).append(program["path"])
    return found


def trace(paths):
    # type: (Sequence[str]) -> Dict[str, Any]
    """Call this after importing the package, which may load libraries by their paths."""
    traced = []
    resolved = set()  # type: Set[str]
    for path in paths:
        needs = _needs_of(path)
        traced.append({"path": path, "needs": needs})
        resolved.update(need["path"] for need in needs if need["path"])
    return {"gpu_binaries": traced, "libraries": binaries.with_kernels(sorted(resolved))}


def _needs_of(path):
    # type: (str) -> List[Dict[str, Any]]
    linked = [name for name in elf.dynamic(path)["needed"] if _NVIDIA_LIBRARY.match(name)]
    needs = []
    for soname in sorted(set(linked + _names_in_text(path))):
        if soname.startswith(loader.DRIVER):
            continue
        found = loader.find(soname, [path])
        needs.append(_need(soname, found, soname in linked))
        for part in cudnn_parts.parts_of(found) if found else ():
            if not part["optional"]:
                needs.append(_need(part["soname"], part["path"], False))
    return needs


def _need(soname, path, linked):
    # type: (str, Optional[str], bool) -> Dict[str, Any]
    return {"soname": soname, "path": path, "linked": linked}


def _names_in_text(path):
    # type: (str) -> List[str]
    """The CUDA libraries that a binary names among its strings, to open them at run time."""
    try:
        with elf.opened(path) as library:
            start, end = library.section(b".rodata")
            return [elf.native(name) for name in _NAME_IN_TEXT.findall(library.data, start, end)]
    except (elf.Malformed, EnvironmentError):
        # The check of its kernels reports a damaged file.
        return []
