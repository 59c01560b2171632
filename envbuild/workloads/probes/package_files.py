"""Find out which installed package each shared library and program belongs to."""

import os
import sys

from . import distributions

MYPY = False
if MYPY:
    from typing import Dict, Iterator, List, Optional, Tuple

    # A package's name, and the size that it records for a file.
    Owner = Tuple[str, Optional[int]]


def find_library_owners(toolkit=None):
    # type: (Optional[str]) -> Dict[str, List[Owner]]
    """Map each installed shared library's real path to the packages that list that file.

    Each package is given as its name and the size that it records for the file. Several packages
    may list the same file. ``toolkit`` is a conda prefix to search in addition to ``sys.prefix``.
    """
    packages = []
    for name, _, dist_info in distributions.list_wheels():
        files = distributions.read_wheel_files(dist_info)
        packages.append((name, os.path.dirname(dist_info), files))
    for prefix in (sys.prefix, toolkit or ""):
        for record in distributions.read_conda_records(prefix):
            packages.append((record["name"], prefix, distributions.list_conda_libraries(record)))

    owners = {}  # type: Dict[str, List[Owner]]
    for name, root, files in packages:
        for path, size in files:
            if not distributions.is_shared_library(path):
                continue
            file_owners = owners.setdefault(os.path.realpath(os.path.join(root, path)), [])
            if name not in dict(file_owners):
                file_owners.append((name, size))

    for name, modules in distributions.list_unrecorded_packages():
        for module in modules:
            for path in _find_module_libraries(module):
                owners.setdefault(os.path.realpath(path), [(name, None)])
    return owners


def first_owner(owners, path):
    # type: (Dict[str, List[Owner]], str) -> Optional[str]
    """Return the name of the package that installed the library at ``path``, or None.

    ``owners`` is the result of ``find_library_owners``. If several packages list the file, the
    first is returned.
    """
    if path not in owners:
        return None
    name, _ = owners[path][0]
    return name


def find_program_owners():
    # type: () -> Dict[str, str]
    """Map each installed program's real path to the name of its package.

    A program is an executable file with no dot in its name.
    """
    packages = []
    for name, _, dist_info in distributions.list_wheels():
        paths = [path for path, _size in distributions.read_wheel_files(dist_info)]
        packages.append((name, os.path.dirname(dist_info), paths))
    for record in distributions.read_conda_records(sys.prefix):
        packages.append((record["name"], sys.prefix, record["files"]))

    owners = {}  # type: Dict[str, str]
    for name, root, paths in packages:
        for path in paths:
            full_path = os.path.join(root, path)
            if "." not in os.path.basename(path) and os.access(full_path, os.X_OK):
                owners.setdefault(os.path.realpath(full_path), name)
    return owners


def _find_module_libraries(module):
    # type: (str) -> Iterator[str]
    """Yield the paths of the shared libraries that belong to the top-level module of this name.

    The module may itself be a shared library (``NAME.so``), or be a package that contains some.
    """
    for path in distributions.find_on_import_path(module + ".*so"):
        yield path
    for root in distributions.find_on_import_path(module):
        for path in walk_shared_libraries(root):
            yield path


def walk_shared_libraries(root):
    # type: (str) -> Iterator[str]
    """Search a folder recursively, and yield each file that is named like a shared library."""
    for folder, _, file_names in os.walk(root):
        for name in file_names:
            if distributions.is_shared_library(name):
                yield os.path.join(folder, name)
