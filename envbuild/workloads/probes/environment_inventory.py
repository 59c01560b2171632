"""What an environment with no lock holds, and what its maker asked for."""

import os
import sys

from . import binaries, distributions, extensions

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Sequence


def take(modules):
    # type: (Sequence[Any]) -> Dict[str, Any]
    """``modules`` are the workload modules of the frameworks that are installed."""
    versions = {r["name"]: r.get("version", "") for r in distributions.conda_records(sys.prefix)}
    # The first on the import path is the one that counts.
    versions.update(
        (name, number) for name, number, _ in reversed(list(distributions.distributions()))
    )
    owners = distributions.owners()
    compiled = binaries.with_kernels(filter(os.path.isfile, owners))
    with_code = {owners[binary["path"]][0][0] for binary in compiled}
    with_code.update(name for module in modules for name in extensions.linked(module))
    return {
        "python": "%d.%d" % sys.version_info[:2],
        "versions": versions,
        "named": _named(),
        "compiled": sorted(with_code),
        "nvidia": [
            {"path": path, "packages": [name for name, _ in records], "own": _author(path, records)}
            for path, records in sorted(owners.items())
            if any(name.startswith("nvidia-") for name, _ in records)
        ],
    }


def _named():
    # type: () -> List[str]
    """What pip noted as requested, and what nothing else needs. uv notes that of every package."""
    found = list(distributions.distributions())
    needed = {name for _, _, folder in found for name, _ in distributions.requirements(folder)}
    found += [(name, "", "") for name, _ in distributions.unlisted()]
    return sorted(
        {name for name, _, folder in found if name not in needed or _asked_of_pip(folder)}
    )


def _asked_of_pip(metadata):
    # type: (str) -> bool
    try:
        with open(os.path.join(metadata, "INSTALLER")) as file:
            return file.read().strip() == "pip" and os.path.exists(metadata + "/REQUESTED")
    except (IOError, OSError):
        return False


def _author(path, records):
    # type: (str, Sequence[Any]) -> Any
    """Of the packages that record a file, the one whose size it has."""
    size = os.path.getsize(path) if os.path.isfile(path) else -1
    return next((name for name, recorded in records if recorded == size), None)
