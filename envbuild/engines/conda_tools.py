"""Programs that envbuild installs for itself, from conda-forge."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from envbuild.indexes import conda_forge
from envbuild.indexes.settings import Sources
from envbuild.util import home
from envbuild.util.progress import Progress, human_size

_UNPACKED = 5
"""Disk needed for each byte downloaded, the unpacked copy in the cache included."""


def installed(name: str, folder: Path | None = None) -> Path | None:
    """The tool's prefix, if its installation ran to the end."""
    prefix = (folder or home.data_dir("tools")) / name
    return prefix if (prefix / ".complete").exists() else None


def install(
    name: str,
    specs: Sequence[str],
    sources: Sources,
    progress: Progress,
    folder: Path | None = None,
) -> Path:
    """The tool's prefix, installing it first if need be."""
    with home.exclusive(f"tool-{name}", progress):
        if prefix := installed(name, folder):
            return prefix
        prefix = (folder or home.data_dir("tools")) / name
        # This marks the prefix as envbuild's own from before its first file is there.
        started = prefix.with_name(f".{name}-started-by-envbuild")
        if not started.exists():
            home.refuse_foreign(prefix)
        progress.step(f"Installing {name} from conda-forge")
        packages = conda_forge.solve(specs, sources)
        size = sum(package.size for package in packages)
        home.require_space(prefix.parent, size * _UNPACKED, f"Installing {name}")
        progress.note(f"Installing {name} ({human_size(size)}) in {prefix}, for envbuild alone.")
        # The prefix is written into the programs, so they cannot be installed aside and moved.
        started.touch()
        shutil.rmtree(prefix, ignore_errors=True)
        conda_forge.install(packages, prefix, sources)
        (prefix / ".complete").touch()
        started.unlink()
        return prefix
