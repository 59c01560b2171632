"""What is installed in this environment, read from its own records."""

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

SHARED_LIBRARY = re.compile(r"\.so(\.\d+)*$")


def normalised(name):
    # type: (str) -> str
    return re.sub(r"[-_.]+", "-", name).lower()


def locate(relative):
    # type: (str) -> List[str]
    """The files that a pattern matches in the first folder of the import path that has any."""
    folders = [folder for folder in sys.path if folder] + _editable(relative.partition("/")[0])
    found = (sorted(glob.glob(os.path.join(literal(folder), relative))) for folder in folders)
    return next((paths for paths in found if paths), [])


def literal(path):
    # type: (str) -> str
    """A path as a pattern that matches only itself."""
    return re.sub(r"([*?[])", r"[\1]", path)


def _editable(module):
    # type: (str) -> List[str]
    """The folder that holds a package which an import hook serves, as after ``pip install -e``."""
    for finder in sys.meta_path if re.match(r"\w+$", module) else ():
        spec = finder.find_spec(module, None) if hasattr(finder, "find_spec") else None
        if spec and spec.origin and spec.submodule_search_locations:
            return [os.path.dirname(os.path.dirname(spec.origin))]
    return []


def distributions():
    # type: () -> Iterator[Tuple[str, str, str]]
    """The name, version and metadata folder of everything installed from a wheel."""
    for folder in sys.path:
        for path in sorted(glob.glob(literal(folder) + "/*.dist-info")) if folder else ():
            name, _, version = os.path.basename(path)[: -len(".dist-info")].rpartition("-")
            yield normalised(name), version, path


def recorded_files(metadata):
    # type: (str) -> List[Tuple[str, Optional[int]]]
    """Each file that a wheel installed, relative to its site folder, and its size if noted."""
    try:
        with open(os.path.join(metadata, "RECORD"), "rb") as record:
            lines = (elf.native(line) for line in record if b"\0" not in line)
            rows = [row for row in csv.reader(lines) if len(row) == 3]
    except (EnvironmentError, csv.Error):
        return [(os.path.basename(metadata) + "/RECORD", None)]
    # Some wheels note a size for the record itself, which an installer then adds to.
    rows = [[path, "", "" if path.endswith("/RECORD") else size] for path, _, size in rows]
    return [(path, int(size) if size.isdigit() else None) for path, _, size in rows]


def conda_records(prefix):
    # type: (Optional[str]) -> Iterator[Dict[str, Any]]
    """What conda noted of each package in a prefix."""
    for path in sorted(glob.glob(literal(prefix) + "/conda-meta/*.json")) if prefix else ():
        name = os.path.basename(path)
        try:
            with open(path, "rb") as file:
                record = dict(json.loads(file.read().decode("utf-8")))
        except (ValueError, TypeError, EnvironmentError):
            record = {}
        yield dict({"name": name, "files": [], "sha256": name}, **record)


def conda_libraries(record):
    # type: (Dict[str, Any]) -> Iterator[Tuple[str, Optional[int]]]
    """A conda package's shared libraries, and the size of each that is not a link."""
    entries = record.get("paths_data", {}).get("paths", ())
    sizes = {e["_path"]: e.get("size_in_bytes") for e in entries if e["path_type"] == "hardlink"}
    return ((path, sizes.get(path)) for path in record["files"] if SHARED_LIBRARY.search(path))


def owners(toolkit=None):
    # type: (Optional[str]) -> Dict[str, List[Tuple[str, Optional[int]]]]
    """For the real path of each shared library, the packages that record it, and with what size."""
    found = {}  # type: Dict[str, List[Tuple[str, Optional[int]]]]
    records = [
        (name, os.path.dirname(metadata), recorded_files(metadata))
        for name, _, metadata in distributions()
    ]
    for prefix in filter(None, (sys.prefix, toolkit)):
        records += [(r["name"], prefix, list(conda_libraries(r))) for r in conda_records(prefix)]
    for name, folder, files in records:
        for path, size in files:
            if SHARED_LIBRARY.search(path):
                known = found.setdefault(os.path.realpath(os.path.join(folder, path)), [])
                known += [] if name in dict(known) else [(name, size)]
    for name, modules in unlisted():
        for path in (path for module in modules for path in _libraries_of(module)):
            found.setdefault(os.path.realpath(path), [(name, None)])
    return found


def program_owners():
    # type: () -> Dict[str, str]
    """The package of each recorded executable that has no suffix, by its real path."""
    records = [
        (name, os.path.dirname(metadata), [path for path, _ in recorded_files(metadata)])
        for name, _, metadata in distributions()
    ]
    records += [(r["name"], sys.prefix, r["files"]) for r in conda_records(sys.prefix)]
    found = {}  # type: Dict[str, str]
    for name, folder, files in records:
        for path in files:
            installed = os.path.join(folder, path)
            if "." not in os.path.basename(path) and os.access(installed, os.X_OK):
                found.setdefault(os.path.realpath(installed), name)
    return found


def unlisted():
    # type: () -> Iterator[Tuple[str, List[str]]]
    """Packages whose files no record lists, as after ``setup.py`` or ``pip install -e``.

    Each comes with its top-level modules.
    """
    folders = [
        path for site in sys.path if site for path in glob.glob(literal(site) + "/*.egg-info")
    ]
    folders += [site + "/EGG-INFO" for site in sys.path if site.endswith(".egg")]
    for _, _, metadata in distributions():
        if any(path.startswith("__editable__") for path, _ in recorded_files(metadata)):
            folders.append(metadata)
    for folder in folders:
        name = re.split(r"-|\.egg", os.path.basename(folder.replace("/EGG-INFO", "")))[0]
        if os.path.isfile(folder + "/top_level.txt"):
            with open(folder + "/top_level.txt", "rb") as file:
                modules = map(elf.native, file.read().split())
            yield normalised(name), [module for module in modules if re.match(r"\w+$", module)]


def _libraries_of(module):
    # type: (str) -> Iterator[str]
    for path in locate(module + ".*so"):
        yield path
    for root in locate(module):
        for folder, _, names in os.walk(root):
            for name in filter(SHARED_LIBRARY.search, names):
                yield os.path.join(folder, name)


def requirements(metadata):
    # type: (str) -> List[Tuple[str, str]]
    """The name and the text of each requirement of a wheel that holds without an extra."""
    try:
        with open(os.path.join(metadata, "METADATA"), "rb") as file:
            header = file.read().decode("utf-8", "replace").partition("\n\n")[0]
    except (IOError, OSError):
        return []
    found = re.findall(r"(?m)^Requires-Dist: *(([\w.-]+).*)", header)
    return [(normalised(name), text.strip()) for text, name in found if "extra ==" not in text]
