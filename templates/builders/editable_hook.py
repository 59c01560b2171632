"""Import an editable package from the mounted folder, and its compiled modules from the image.

If the folder is not mounted, the image's own copy is used. This runs on Python 2.7 or newer.
make_editable.py copies this file into the wheel, and appends a call to ``install``.
"""
# ruff: noqa: F401, UP035, UP036, UP004, RUF005

import os
import sys

if sys.version_info[0] > 2:
    from importlib.machinery import PathFinder
    from importlib.util import spec_from_file_location

MYPY = False
if MYPY:
    from typing import Any, Dict


class EditableFinder(object):
    """An import hook that knows the folder of each top-level module, and each built module."""

    def __init__(self, roots, built):
        # type: (Dict[str, str], Dict[str, str]) -> None
        self.roots = roots
        self.built = built

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, Any) -> Any
        if name in self.built:
            file = os.path.join(os.path.dirname(__file__), self.built[name])
            return spec_from_file_location(name, file)
        if name not in self.roots:
            return None
        spec = PathFinder.find_spec(name, [self.roots[name]])
        if spec and spec.submodule_search_locations and not spec.has_location:
            # A namespace package would otherwise recompute its path from sys.path.
            installed_spec = PathFinder.find_spec(name)
            other_locations = list(
                (installed_spec and installed_spec.submodule_search_locations) or ()
            )
            spec.submodule_search_locations = [
                os.path.join(self.roots[name], name)
            ] + other_locations
        return spec


def install(PROJECT, ROOTS, BUILT):
    # type: (str, Dict[str, str], Dict[str, str]) -> None
    """Make imports use the project folder, if it is mounted. See make_editable.py."""
    roots = {top: os.path.normpath(os.path.join(PROJECT, root)) for top, root in ROOTS.items()}
    project_files = (os.path.join(PROJECT, name) for name in ("setup.py", "pyproject.toml"))
    if not any(map(os.path.isfile, project_files)):
        return
    folders = sorted(set(roots.values())) or [PROJECT]
    if sys.version_info[0] == 2:
        sys.path[:0] = folders
    else:
        sys.meta_path.insert(0, EditableFinder(roots, BUILT))
        sys.path.extend(folders)
