"""Read the metadata of the Python distributions and conda packages in this environment."""

import csv
import glob
import json
import os
import re
import sys

from . import elf

MYPY = False
if MYPY:
    from typing import Any, Dict, Iterator, List, Optional, Tuple

    # A relative path, and the file's size in bytes if the package records it.
    RecordedFile = Tuple[str, Optional[int]]

_SHARED_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_MODULE_NAME = re.compile(r"\w+$")
_REQUIREMENT = re.compile(r"(?m)^Requires-Dist: *(([\w.-]+).*)")
_RECORD_COLUMNS = 3  # The path, the hash and the size.


def normalise_name(name):
    # type: (str) -> str
    """Return a package's name in the normal form of PEP 503."""
    return re.sub(r"[-_.]+", "-", name).lower()


def is_nvidia_package(name, starting_with=""):
    # type: (str, str) -> bool
    """Return whether a package's name starts with "nvidia-", followed by ``starting_with``.

    This repeats the rule for the group ``wheel`` in ``matrices/nvidia-packages.csv``, because that
    file is not available inside an image.
    """
    return name.startswith("nvidia-" + starting_with)


def is_shared_library(path):
    # type: (str) -> bool
    """Return whether a file is named like a shared library, such as libfoo.so.1."""
    return _SHARED_LIBRARY.search(path) is not None


def escape_glob(path):
    # type: (str) -> str
    """Return a glob pattern that matches only this path. Python 2 has no ``glob.escape``."""
    return re.sub(r"([*?[])", r"[\1]", path)


def find_on_import_path(pattern):
    # type: (str) -> List[str]
    """Match a glob pattern, such as "torch/lib/*.so", in each folder that Python imports from.

    Return the sorted matches from the first folder that has any.
    """
    top_level_name = pattern.partition("/")[0]
    folders = [folder for folder in sys.path if folder] + _find_editable_folder(top_level_name)
    for folder in folders:
        paths = glob.glob(os.path.join(escape_glob(folder), pattern))
        if paths:
            return sorted(paths)
    return []


def _find_editable_folder(module):
    # type: (str) -> List[str]
    """Find a package through Python's import hooks, which ``pip install -e`` may rely on.

    Return a list with the folder that contains the package, or an empty list if it is not found.
    """
    if not _MODULE_NAME.match(module):
        return []
    for finder in sys.meta_path:
        spec = finder.find_spec(module, None) if hasattr(finder, "find_spec") else None
        if spec and spec.origin and spec.submodule_search_locations:
            return [os.path.dirname(os.path.dirname(spec.origin))]
    return []


def list_wheels():
    # type: () -> Iterator[Tuple[str, str, str]]
    """Yield the name, version and .dist-info folder of each installed wheel, in sys.path order."""
    for folder in sys.path:
        if not folder:
            continue
        for dist_info in sorted(glob.glob(escape_glob(folder) + "/*.dist-info")):
            stem = os.path.basename(dist_info)[: -len(".dist-info")]
            name, _, version = stem.rpartition("-")
            yield normalise_name(name), version, dist_info


def read_wheel_files(dist_info):
    # type: (str) -> List[RecordedFile]
    """Return the path and size of each file in a wheel's RECORD, its list of installed files.

    The paths are relative to site-packages. If the RECORD is unreadable, return only the RECORD's
    own path, so that a missing RECORD is reported like any other missing file.
    """
    try:
        with open(os.path.join(dist_info, "RECORD"), "rb") as record:
            lines = (elf.to_native_str(line) for line in record if b"\0" not in line)
            rows = [row for row in csv.reader(lines) if len(row) == _RECORD_COLUMNS]
    except (EnvironmentError, csv.Error):
        return [(os.path.basename(dist_info) + "/RECORD", None)]
    files = []
    for path, _, size in rows:
        # Some wheels record a size for the RECORD itself, but installers add lines to it.
        has_size = size.isdigit() and not path.endswith("/RECORD")
        files.append((path, int(size) if has_size else None))
    return files


def read_wheel_requirements(dist_info):
    # type: (str) -> List[Tuple[str, str]]
    """Return the name and full text of each of a wheel's requirements, except those of extras."""
    try:
        with open(os.path.join(dist_info, "METADATA"), "rb") as file:
            headers = file.read().decode("utf-8", "replace").partition("\n\n")[0]
    except EnvironmentError:
        return []
    return [
        (normalise_name(name), text.strip())
        for text, name in _REQUIREMENT.findall(headers)
        if "extra ==" not in text
    ]


def list_unrecorded_packages():
    # type: () -> Iterator[Tuple[str, List[str]]]
    """Yield the name and top-level modules of each package that has no list of its source files.

    A wheel lists its files in its RECORD, but ``setup.py install`` and ``pip install -e`` leave no
    such list.
    """
    metadata_folders = []
    for folder in sys.path:
        if folder:
            metadata_folders.extend(glob.glob(escape_glob(folder) + "/*.egg-info"))
    metadata_folders += [folder + "/EGG-INFO" for folder in sys.path if folder.endswith(".egg")]
    for _, _, dist_info in list_wheels():
        if any(path.startswith("__editable__") for path, _ in read_wheel_files(dist_info)):
            metadata_folders.append(dist_info)

    for folder in metadata_folders:
        top_level_path = folder + "/top_level.txt"
        if not os.path.isfile(top_level_path):
            continue
        folder_name = os.path.basename(folder.replace("/EGG-INFO", ""))
        name = re.split(r"-|\.egg", folder_name)[0]
        with open(top_level_path, "rb") as file:
            modules = [elf.to_native_str(word) for word in file.read().split()]
        yield normalise_name(name), [module for module in modules if _MODULE_NAME.match(module)]


def read_conda_records(prefix):
    # type: (Optional[str]) -> Iterator[Dict[str, Any]]
    """Yield the metadata of each conda package in a prefix, from ``conda-meta/*.json``.

    A damaged JSON file gives a record with no files, whose name and hash are the JSON file's name.
    """
    if not prefix:
        return
    for path in sorted(glob.glob(escape_glob(prefix) + "/conda-meta/*.json")):
        file_name = os.path.basename(path)
        try:
            with open(path, "rb") as file:
                fields = dict(json.loads(file.read().decode("utf-8")))
        except (ValueError, TypeError, EnvironmentError):
            fields = {}
        record = {"name": file_name, "files": [], "sha256": file_name}  # type: Dict[str, Any]
        record.update(fields)
        yield record


def list_conda_libraries(record):
    # type: (Dict[str, Any]) -> List[RecordedFile]
    """Return the path and size of a conda package's shared libraries. A symlink's size is None."""
    sizes = {}
    for entry in record.get("paths_data", {}).get("paths", ()):
        if entry["path_type"] == "hardlink":
            sizes[entry["_path"]] = entry.get("size_in_bytes")
    return [(path, sizes.get(path)) for path in record["files"] if is_shared_library(path)]
