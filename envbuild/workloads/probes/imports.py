"""Importing a package by the name under which it was installed."""

import importlib
import re
import sys

from ..isolation import Skip
from .distributions import conda_records, distributions, normalised, recorded_files, unlisted

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Set

_NOT_THE_PACKAGE = re.compile(r"_|(tests?|docs?|examples?|benchmarks?|scripts?|setup|conftest)\b")
_DRIVER_LIBRARY = re.compile(
    r"lib(cuda|nvidia-[\w-]+|nvcuvid|nvoptix)\.so[.\d]*: cannot open shared object"
)
# lib*.so with no ABI tag is a plain library, which Python cannot import.
_MODULE = re.compile(r"((?:[^\W\d]\w*/)*)(?!lib\w*\.so$)([^\W\d]\w*)(?:\.py|(?:\.[\w-]+)?\.so)$")


def import_package(name):
    # type: (str) -> Dict[str, Any]
    """Import the modules that a distribution provides."""
    modules = modules_of(name, _files_of(name))
    no_driver = None
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            no_driver = _DRIVER_LIBRARY.search(repr(error))
            if not no_driver:
                raise
    if no_driver:
        raise Skip("it imports only where there is a driver: %s" % no_driver.group())
    return {"modules": modules}


def _files_of(name):
    # type: (str) -> List[str]
    """A wheel's or a conda package's files, relative to the site folder."""
    for found, modules in unlisted():
        if found == name:
            return [module + "/__init__.py" for module in modules]
    for found, _, metadata in distributions():
        if found == name:
            return [path for path, _ in recorded_files(metadata)]
    for record in conda_records(sys.prefix):
        if normalised(record["name"]) == name:
            return [str(path.partition("site-packages/")[2]) for path in record["files"]]
    raise ImportError("%s is not installed" % name)


def modules_of(name, paths):
    # type: (str, List[str]) -> List[str]
    """The outermost importable things among a wheel's files; just its namesake if it has one."""
    known = set(paths)
    outermost, loose = set(), set()
    for match in filter(None, map(_MODULE.match, paths)):
        parts = (match.group(1) + match.group(2)).split("/")
        # Descend through namespaces, such as google/, to the first real package.
        inits = (n for n in range(1, len(parts)) if "/".join(parts[:n]) + "/__init__.py" in known)
        depth = next(inits, None)
        if depth or len(parts) == 1:
            outermost.add(".".join(parts[:depth]))
        else:
            loose.add(".".join(parts))

    def public(modules):
        # type: (Set[str]) -> List[str]
        return [m for m in modules if not any(map(_NOT_THE_PACKAGE.match, m.split(".")))]

    namesakes = [module for module in outermost | loose if normalised(module) == name]
    private = [module for module in outermost if module.startswith("_")]
    return sorted(namesakes or public(outermost) or public(loose) or private)
