"""Find the CUDA libraries that a package's GPU binaries need, and the files they resolve to."""

import os
import re

from . import binaries, cudnn_parts, elf, loader, package_files

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Sequence, Set

_NVIDIA_LIBRARY = re.compile(r"lib(cu|nv|nccl|npp)")
# A name that is passed to dlopen. NCCL is left out, since it is opened only for several GPUs.
_DLOPEN_NAME = re.compile(b"lib(?:cu|nvrtc)[A-Za-z_]*\\.so\\.[0-9][0-9.]*(?=\0)")


def find_gpu_binaries_by_package(excluded_packages):
    # type: (Sequence[str]) -> Dict[str, List[str]]
    """Return the paths of each package's libraries and programs that contain GPU code."""
    package_by_path = {}
    for path, file_owners in package_files.find_library_owners().items():
        package, _ = file_owners[0]
        if package not in excluded_packages and os.path.isfile(path):
            package_by_path[path] = package

    paths_by_package = {}  # type: Dict[str, List[str]]
    for library in binaries.read_gpu_libraries(sorted(package_by_path)):
        paths_by_package.setdefault(package_by_path[library["path"]], []).append(library["path"])
    for program in binaries.read_gpu_programs():
        if program["package"] not in excluded_packages:
            paths_by_package.setdefault(program["package"], []).append(program["path"])
    return paths_by_package


def trace_needed_libraries(paths, sonames):
    # type: (Sequence[str], Sequence[str]) -> Dict[str, Any]
    """Return the CUDA libraries that each binary needs, and those libraries' GPU architectures.

    Call this after importing the binaries' package. The import may load libraries from folders that
    the dynamic loader does not search. ``sonames`` are libraries that the package is known to open
    by name, which its binaries may not show.
    """
    gpu_binaries = []
    resolved_paths = set()  # type: Set[str]
    for path in paths:
        needs = _list_needed_libraries(path)
        gpu_binaries.append({"path": path, "needs": needs})
        resolved_paths.update(need["path"] for need in needs if need["path"])
    opened = _find_libraries(sonames, paths, linked=())
    resolved_paths.update(need["path"] for need in opened if need["path"])
    libraries = binaries.read_gpu_libraries(sorted(resolved_paths))
    return {"gpu_binaries": gpu_binaries, "opened": opened, "libraries": libraries}


def _list_needed_libraries(path):
    # type: (str) -> List[Dict[str, Any]]
    """Return the CUDA libraries that a binary links to or may open, and where each is found."""
    needed = elf.read_dynamic_entries(path)["needed"]
    linked = [soname for soname in needed if _NVIDIA_LIBRARY.match(soname)]
    return _find_libraries(linked + _find_dlopen_names(path), [path], linked)


def _find_libraries(sonames, openers, linked):
    # type: (Sequence[str], Sequence[str], Sequence[str]) -> List[Dict[str, Any]]
    """Return where the binaries ``openers`` find each library, and the required parts of cuDNN."""
    needs = []  # type: List[Dict[str, Any]]
    for soname in sorted(set(sonames)):
        if soname.startswith(loader.DRIVER_PREFIXES):
            continue
        library_path = loader.find_library(soname, openers)
        needs.append({"soname": soname, "path": library_path, "linked": soname in linked})
        if not library_path:
            continue
        for part in cudnn_parts.describe_cudnn_parts(library_path):
            if not part["optional"]:
                needs.append({"soname": part["soname"], "path": part["path"], "linked": False})
    return needs


def _find_dlopen_names(path):
    # type: (str) -> List[str]
    """Return the CUDA sonames among a binary's strings. The binary may pass these to dlopen."""
    try:
        with elf.open_elf(path) as library:
            start, end = library.section_range(b".rodata")
            return [
                elf.to_native_str(name) for name in _DLOPEN_NAME.findall(library.data, start, end)
            ]
    except (elf.MalformedElfError, EnvironmentError):
        # Ignore a damaged file here, because the ``binaries`` probe reports it.
        return []
