"""Compiled extensions: other packages' libraries that link against a framework's."""

import ctypes
import functools
import importlib
import os
import re

from ..isolation import isolated
from . import distributions, elf

MYPY = False
if MYPY:
    from typing import Any, Dict, List

_TIME_LIMIT = 60


def linked(module):
    # type: (Any) -> Dict[str, List[str]]
    """Each package's extensions for the framework that this workload module serves."""
    pattern = getattr(module, "EXTENSIONS_LINK", None)
    owners = distributions.owners() if pattern else {}
    found = {}  # type: Dict[str, List[str]]
    # Whoever brings those libraries is the framework, or a part of it.
    own = {
        name
        for path, records in owners.items()
        for name, _ in records
        if re.match(str(pattern), os.path.basename(path))
    }
    for path, records in sorted(owners.items()):
        if not own & set(dict(records)) and not records[0][0].startswith("nvidia-cu"):
            needed = elf.dynamic(path)["needed"]
            if any(re.match(str(pattern), soname) for soname in needed):
                found.setdefault(records[0][0], []).append(path)
    return found


def survey(module, framework):
    # type: (Any, str) -> Dict[str, Any]
    """Load each, in a process of its own. Packages often hide that theirs does not load."""
    found = linked(module)
    if found:
        importlib.import_module(framework)
    metadata = {name: folder for name, _, folder in distributions.distributions()}
    return {
        "packages": [
            {
                "name": name,
                "wants": [
                    text
                    for wanted, text in distributions.requirements(metadata.get(name, ""))
                    if wanted == framework
                ],
                "files": [_try(path, module.EXTENSIONS_CALL) for path in paths],
            }
            for name, paths in sorted(found.items())
        ]
    }


def _try(path, symbols):
    # type: (str, str) -> Dict[str, Any]
    result = isolated(functools.partial(_load, path), _TIME_LIMIT)
    lacked = re.search(r"undefined symbol: (\S+)", result.get("facts", {}).get("error", ""))
    return {
        "file": os.path.basename(path),
        "loads": result.get("facts") == {},
        "lacks": lacked.group(1) if lacked and re.match(symbols, lacked.group(1)) else None,
    }


def _load(path):
    # type: (str) -> Dict[str, Any]
    try:
        ctypes.CDLL(path)
    except OSError as error:
        return {"error": str(error)}
    return {}
