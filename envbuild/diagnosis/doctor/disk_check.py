"""Check that there is enough free disk space to build an image."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from envbuild.nvidia.host.description import HostProblem
from envbuild.util.paths import cache_dir, data_dir
from envbuild.util.progress import human_size

# A framework's image takes about 6 GB, and as much again while it is built.
_WARNING_BELOW = 15e9
_ERROR_BELOW = 2e9


class DiskSpace(Struct, frozen=True):
    """The free bytes on the file system that holds a folder."""

    path: str
    free: int


def measure_disks(engine_storage: Path | None) -> tuple[DiskSpace, ...]:
    """Measure the free space in the engine's storage folder and envbuild's data and cache folders.

    Folders that are on the same file system give only one result.
    """
    by_device: dict[int, DiskSpace] = {}
    for folder in (engine_storage, data_dir(), cache_dir()):
        # Docker Desktop names a folder that exists only inside its virtual machine.
        if folder and os.path.isdir(folder):
            disk = DiskSpace(str(folder), shutil.disk_usage(folder).free)
            by_device.setdefault(folder.stat().st_dev, disk)
    return tuple(by_device.values())


def find_full_disks(disks: Iterable[DiskSpace]) -> list[HostProblem]:
    """Return a warning or an error for each disk that may be too full for a build."""
    findings = []
    for disk in disks:
        if disk.free >= _WARNING_BELOW:
            continue
        message = (
            f"{disk.path} has {human_size(disk.free)} free, and building a framework's image "
            f"can take {human_size(_WARNING_BELOW)}."
        )
        fix = (
            "Free some space (`envbuild prune` removes old images), or use another disk: "
            "ENVBUILD_HOME moves envbuild's folders, and Docker's data-root setting (or "
            "containerd's root) moves images."
        )
        findings.append(
            HostProblem("disk", message, fix, "error" if disk.free < _ERROR_BELOW else "warning")
        )
    return findings
