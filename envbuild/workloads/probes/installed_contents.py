"""What is installed, for comparison with a lock."""

import os
import re
import sys

from . import elf
from .distributions import (
    SHARED_LIBRARY,
    conda_libraries,
    conda_records,
    distributions,
    recorded_files,
    requirements,
)

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Optional, Tuple

_DPKG_STATUS = "/var/lib/dpkg/status"


def installed(toolkit=None):
    # type: (Optional[str]) -> Dict[str, Any]
    """Every package, and which files are gone, cut short or of another size.

    The files are those of the wheels, and the libraries in the conda prefix ``toolkit``.
    """
    conda, cuda = list(conda_records(sys.prefix)), list(conda_records(toolkit))
    folders = {os.path.basename(os.path.dirname(p)) for record in conda for p in record["files"]}
    wheels = []
    sizes = {}  # type: Dict[str, List[Tuple[str, Optional[int]]]]
    for name, version, metadata in distributions():
        from_conda = os.path.basename(metadata) in folders
        requires = [text for _, text in requirements(metadata)]
        wheels.append({"name": name, "version": version, "conda": from_conda, "requires": requires})
        site = os.path.dirname(os.path.realpath(metadata))
        for path, size in recorded_files(metadata):
            if not path.endswith(".pyc"):
                sizes.setdefault(os.path.normpath(os.path.join(site, path)), []).append(
                    (name, size)
                )
    for record in cuda:
        for path, size in conda_libraries(record):
            sizes.setdefault(os.path.join(toolkit or "", path), []).append((record["name"], size))
    missing, broken, changed = [], [], []
    for path, owners in sorted(sizes.items()):
        if not os.path.exists(path):
            missing.append([owners[0][0], path])
        # Wheels may overwrite each other's files, so any owner's size will do.
        elif not any(size in (None, os.path.getsize(path)) for _, size in owners):
            if SHARED_LIBRARY.search(path) and not _is_whole_elf(path):
                broken.append([owners[0][0], path])
            else:
                changed.append([owners[0][0], path])
    return {
        "python": "%d.%d" % sys.version_info[:2],
        "wheels": wheels,
        "conda": [record["sha256"] for record in conda],
        "toolkit": [record["sha256"] for record in cuda],
        "debian": debian_packages(_DPKG_STATUS),
        "missing": missing,
        "broken": broken,
        "changed": changed,
    }


def _is_whole_elf(path):
    # type: (str) -> bool
    """Whether the file holds its own table of sections, which linkers put last."""
    try:
        with elf.opened(path):
            return True
    except elf.Malformed:
        return False


def debian_packages(status):
    # type: (str) -> List[str]
    """The names that dpkg has installed, and those that they stand in for."""
    if not os.path.exists(status):
        return []
    with open(status, "rb") as file:
        entries = file.read().decode("utf-8", "replace").split("\n\n")
    return sorted(
        name.split()[0]
        for entry in entries
        if re.search(r"(?m)^Status: .* installed$", entry)
        for names in re.findall(r"(?m)^(?:Package|Provides): (.+)", entry)
        for name in names.split(",")
    )
