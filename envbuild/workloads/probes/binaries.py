"""Finding the libraries that hold device code."""

import os
import re
import sys

from . import distributions, elf, fatbin_reader, loader

MYPY = False
if MYPY:
    from typing import Any, Dict, Iterable, Iterator, List, Optional, Sequence, Set, Tuple

_NOT_FILES = ("/proc", "/sys", "/dev")
# The engine brings these, so they are not the image's.
_DRIVER = loader.DRIVER + ("libcudadebugger.", "libnvcuvid.", "libnvoptix.")


def read(path):
    # type: (str) -> Dict[str, Any]
    """What :func:`fatbin.read` says of a file, or why it cannot be read."""
    found = {"file": os.path.basename(path), "path": os.path.realpath(path)}  # type: Dict[str, Any]
    try:
        with elf.opened(path) as library:
            code = fatbin_reader.read(library)
            needed = " ".join(library.dynamic()["needed"]) if code["targets"] else ""
            found.update(code)
            runtime = re.search(r"libcudart\S*\.so\.(\d+)(\.\d+)?", needed)
            return dict(found, runtime=runtime and runtime.group(1) + (runtime.group(2) or ".0"))
    except elf.Foreign as error:
        return dict(found, error=str(error), foreign=True)
    except elf.Malformed as error:
        return dict(found, error=str(error))
    except EnvironmentError as error:
        return dict(found, error=error.strerror, foreign=True)


def matching(patterns):
    # type: (Sequence[str]) -> Dict[str, Any]
    """Every file that these patterns match on the import path."""
    found = []  # type: List[Dict[str, Any]]
    for pattern in patterns:
        paths = distributions.locate(pattern)
        absent = [{"file": pattern, "error": "it is absent"}]
        found += [dict(binary, pattern=pattern) for binary in list(map(read, paths)) or absent]
    return {"binaries": found}


def with_kernels(paths):
    # type: (Iterable[str]) -> List[Dict[str, Any]]
    """Those of these libraries that hold device code, or are damaged."""
    libraries = (path for path in paths if _is_library(os.path.basename(path)))
    return [
        binary
        for binary in map(read, libraries)
        if binary.get("targets") or (binary.get("error") and not binary.get("foreign"))
    ]


def programs_with_kernels():
    # type: () -> List[Dict[str, Any]]
    """The programs in this environment's packages that hold device code, each with its package."""
    found = []
    for path, package in sorted(distributions.program_owners().items()):
        program = read(path)
        if program.get("targets"):
            found.append(dict(program, package=package))
    return found


def everywhere(scope, toolkit):
    # type: (str, Optional[str]) -> Dict[str, Any]
    """The GPU binaries of the whole ``image``, or of this ``environment``, with their packages."""
    owners = distributions.owners(toolkit)
    own_prefix = [sys.prefix] if sys.prefix not in ("/", "/usr", "/usr/local") else []
    roots = ["/"] if scope == "image" else own_prefix + list(filter(os.path.isdir, sys.path))
    paths = [path for path in sorted(owners) if os.path.isfile(path)]
    found = with_kernels(_distinct(paths + [path for root in roots for path in _walk(root)]))
    for binary in found:
        binary["package"] = owners.get(binary["path"], [(None, None)])[0][0]
    return {"binaries": found + programs_with_kernels()}


def _is_library(name):
    # type: (str) -> bool
    return bool(distributions.SHARED_LIBRARY.search(name)) and not name.startswith(_DRIVER)


def _walk(root):
    # type: (str) -> Iterator[str]
    for folder, below, files in os.walk(root):
        below[:] = sorted(name for name in below if os.path.join(folder, name) not in _NOT_FILES)
        for name in sorted(files):
            path = os.path.join(folder, name)
            if _is_library(name) and not os.path.islink(path) and os.path.isfile(path):
                yield path


def _distinct(paths):
    # type: (Sequence[str]) -> Iterator[str]
    """Package caches hold hard links to what is installed."""
    seen = set()  # type: Set[Tuple[int, int]]
    for path in paths:
        status = os.stat(path)
        if (status.st_dev, status.st_ino) not in seen:
            seen.add((status.st_dev, status.st_ino))
            yield path
