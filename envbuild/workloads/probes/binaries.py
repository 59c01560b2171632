"""Find the libraries and programs that contain GPU code, and read their GPU architectures."""

import os
import re
import sys

from . import distributions, elf, fatbin_reader, loader, package_files

MYPY = False
if MYPY:
    from typing import Any, Dict, Iterable, Iterator, List, Optional, Sequence, Set, Tuple

_VIRTUAL_FOLDERS = ("/proc", "/sys", "/dev")
# Other software shares these prefixes, so they are not scanned as a part of an environment.
_SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
# The container engine mounts these from the host, so they are not a part of the image.
_HOST_LIBRARIES = loader.DRIVER_PREFIXES + ("libcudadebugger.", "libnvcuvid.", "libnvoptix.")
_CUDA_RUNTIME = re.compile(r"libcudart\S*\.so\.(\d+)(\.\d+)?")


def read_binary(path):
    # type: (str) -> Dict[str, Any]
    """Read a binary's GPU architectures, and the version of the CUDA runtime that it links to.

    If the file cannot be read, the result has an ``error`` message instead. It then also has
    ``foreign`` set if the error is no sign of damage: for example, if the file is for another
    processor, or if there is no permission to read it.
    """
    binary = {"file": os.path.basename(path), "path": os.path.realpath(path)}  # type: Dict[str, Any]
    try:
        with elf.open_elf(path) as library:
            binary_targets = fatbin_reader.read_gpu_targets(library)
            runtime = _linked_cuda_runtime(library) if binary_targets["targets"] else None
            size = len(library.data)
    except elf.ForeignFileError as error:
        return dict(binary, error=str(error), foreign=True)
    except elf.MalformedElfError as error:
        return dict(binary, error=str(error))
    except EnvironmentError as error:
        return dict(binary, error=error.strerror, foreign=True)
    binary.update(binary_targets, runtime=runtime, size=size)
    return binary


def _linked_cuda_runtime(library):
    # type: (elf.ElfFile) -> Optional[str]
    """Return the version in the name of the libcudart that a library needs, such as "12.0"."""
    match = _CUDA_RUNTIME.search(" ".join(library.dynamic_entries()["needed"]))
    if not match:
        return None
    return match.group(1) + (match.group(2) or ".0")


def read_matching_binaries(patterns):
    # type: (Sequence[str]) -> Dict[str, Any]
    """Read the GPU architectures of the files that these glob patterns match under ``sys.path``.

    A pattern that matches no file gives an entry with an ``error``.
    """
    binaries = []  # type: List[Dict[str, Any]]
    for pattern in patterns:
        paths = distributions.find_on_import_path(pattern)
        if not paths:
            binaries.append({"file": pattern, "error": "it is absent", "pattern": pattern})
        for path in paths:
            binaries.append(dict(read_binary(path), pattern=pattern))
    return {"binaries": binaries}


def read_gpu_libraries(paths):
    # type: (Iterable[str]) -> List[Dict[str, Any]]
    """Describe each shared library among these paths that has GPU code or is damaged."""
    libraries = []
    for path in paths:
        if not _is_image_library(os.path.basename(path)):
            continue
        binary = read_binary(path)
        is_damaged = binary.get("error") and not binary.get("foreign")
        if binary.get("targets") or is_damaged:
            libraries.append(binary)
    return libraries


def read_gpu_programs():
    # type: () -> List[Dict[str, Any]]
    """Return the installed programs that contain GPU code, each with its package."""
    programs = []
    for path, package in sorted(package_files.find_program_owners().items()):
        program = read_binary(path)
        if program.get("targets"):
            programs.append(dict(program, package=package))
    return programs


def scan_for_gpu_binaries(scope, toolkit):
    # type: (str, Optional[str]) -> Dict[str, Any]
    """Find every library and program that has GPU code, and the package that installed it.

    ``scope`` is "image" to search the whole file system, or "environment" to search only this
    Python's folders. ``toolkit`` is the conda prefix of the CUDA toolkit, if there is one.
    """
    owners = package_files.find_library_owners(toolkit)
    # Put the paths that packages list first, so that they win over other hard links to the same
    # file.
    paths = [path for path in sorted(owners) if os.path.isfile(path)]
    for root in _list_scan_roots(scope):
        paths.extend(_walk_libraries(root))

    libraries = read_gpu_libraries(_skip_duplicate_links(paths))
    for library in libraries:
        library["package"] = package_files.first_owner(owners, library["path"])
    return {"binaries": libraries + read_gpu_programs()}


def _list_scan_roots(scope):
    # type: (str) -> List[str]
    if scope == "image":
        return ["/"]
    import_folders = [folder for folder in sys.path if os.path.isdir(folder)]
    if sys.prefix in _SYSTEM_PREFIXES:
        return import_folders
    return [sys.prefix] + import_folders


def _is_image_library(file_name):
    # type: (str) -> bool
    return distributions.is_shared_library(file_name) and not file_name.startswith(_HOST_LIBRARIES)


def _walk_libraries(root):
    # type: (str) -> Iterator[str]
    """Yield the shared libraries under a folder, without following symbolic links."""
    for folder, subfolders, file_names in os.walk(root):
        subfolders[:] = sorted(
            name for name in subfolders if os.path.join(folder, name) not in _VIRTUAL_FOLDERS
        )
        for name in sorted(file_names):
            path = os.path.join(folder, name)
            if _is_image_library(name) and not os.path.islink(path) and os.path.isfile(path):
                yield path


def _skip_duplicate_links(paths):
    # type: (Sequence[str]) -> Iterator[str]
    """Yield the paths, skipping any that is a link to a file already yielded.

    Package caches, for example, contain hard links to the installed files.
    """
    seen = set()  # type: Set[Tuple[int, int]]
    for path in paths:
        status = os.stat(path)
        identity = (status.st_dev, status.st_ino)
        if identity not in seen:
            seen.add(identity)
            yield path
