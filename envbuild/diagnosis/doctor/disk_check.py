"""Whether there is room for an image."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from envbuild.nvidia.host.description import Finding
from envbuild.util import home
from envbuild.util.progress import human_size

# A framework's image takes about 6 GB, and as much again while it is built.
_COMFORTABLE = 15e9
_TOO_LITTLE = 2e9


class Disk(Struct, frozen=True):
    path: str
    free: int
    """In bytes."""


def disks(storage: Path | None) -> tuple[Disk, ...]:
    """The file systems under the engine's ``storage`` and envbuild's own folders, each once."""
    found: dict[int, Disk] = {}
    for folder in (storage, home.data_dir(), home.cache_dir()):
        # Docker Desktop names a folder inside its virtual machine.
        if folder and os.path.isdir(folder):
            disk = Disk(str(folder), shutil.disk_usage(folder).free)
            found.setdefault(folder.stat().st_dev, disk)
    return tuple(found.values())


def shortages(found: Iterable[Disk]) -> list[Finding]:
    return [
        Finding(
            "disk",
            f"{disk.path} has {human_size(disk.free)} free, and building a framework's image "
            f"can take {human_size(_COMFORTABLE)}.",
            "Free some space (`envbuild prune` removes old images), or use another disk: "
            "ENVBUILD_HOME moves envbuild's folders, and data-root moves Docker.",
            "error" if disk.free < _TOO_LITTLE else "warning",
        )
        for disk in found
        if disk.free < _COMFORTABLE
    ]
