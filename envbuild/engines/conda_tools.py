"""Installing the programs that envbuild itself needs, such as Podman, from conda-forge."""

import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from envbuild.indexes import conda_forge
from envbuild.indexes.conda_solver import CondaSolver
from envbuild.indexes.settings import Sources
from envbuild.model.platform import find_platform
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.mutexes import exclusive_mutex
from envbuild.util.paths import data_dir, require_empty_folder, require_free_space
from envbuild.util.progress import Progress, human_size

# The disk space needed for each downloaded byte, including the copy in the package cache.
_DISK_PER_DOWNLOADED_BYTE = 5
_COMPLETE_MARKER = ".complete"
_INSTALL_HINTS = {
    "podman": "Install Docker or Podman, for example with `sudo apt install podman uidmap`.",
    "buildx": "Install Docker's buildx plugin: the package docker-buildx or docker-buildx-plugin.",
}


def can_run_linux_tools() -> bool:
    """Return whether this machine can run the Podman and Apptainer that envbuild installs."""
    return sys.platform == "linux" and find_platform(platform.machine()) is not None


def find_installed_tool(name: str, folder: Path | None = None) -> Path | None:
    """Return the folder in which a tool is installed, or None if it is missing or incomplete.

    ``folder`` is the parent folder of all tools, by default in envbuild's data folder.
    """
    prefix = (folder or data_dir("tools")) / name
    return prefix if (prefix / _COMPLETE_MARKER).exists() else None


def install_tool(
    name: str,
    specs: Sequence[str],
    sources: Sources,
    progress: Progress,
    folder: Path | None = None,
) -> Path:
    """Install the conda ``specs`` of a tool in ``folder/name`` if necessary, and return that path.

    ``folder`` defaults to ``tools`` in envbuild's data folder.
    """
    with exclusive_mutex(f"tool-{name}", progress):
        prefix = (folder or data_dir("tools")) / name
        if find_installed_tool(name, folder):
            return prefix
        # This marker shows that a half-filled prefix is envbuild's own, and safe to delete.
        started_marker = prefix.with_name(f".{name}-started-by-envbuild")
        if not started_marker.exists():
            require_empty_folder(prefix)
        progress.step(f"Installing {name} from conda-forge")
        try:
            with CondaSolver(sources, None) as solver:
                packages = conda_forge.solve_conda_packages(specs, solver)
        except BadInputError as error:
            # A mirror of conda-forge may have few packages for Arm.
            raise UnavailableError(
                f"Cannot install {name} on this {platform.machine()} machine. {error.message}",
                _INSTALL_HINTS.get(name, f"Install {name} yourself, and put it on PATH."),
            ) from error
        size = sum(package.size for package in packages)
        require_free_space(prefix.parent, size * _DISK_PER_DOWNLOADED_BYTE, f"Installing {name}")
        progress.note(f"Installing {name} ({human_size(size)}) in {prefix}, for envbuild alone.")
        # conda writes the prefix into the programs, so they must be installed in place.
        started_marker.touch()
        shutil.rmtree(prefix, ignore_errors=True)
        conda_forge.install_conda_packages(packages, prefix, sources)
        (prefix / _COMPLETE_MARKER).touch()
        started_marker.unlink()
        return prefix
