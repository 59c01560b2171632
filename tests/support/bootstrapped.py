"""envbuild, for engines that share one bootstrap: ``python bootstrapped.py ARCHIVE ARGUMENT...``

The first to need the base bootstraps it and keeps it as ARCHIVE. Each imports it as usual.
"""

import shutil
import sys
from pathlib import Path

from filelock import FileLock

from envbuild.cli.app import main
from envbuild.image import base_image, bootstrap


def once(folder, sources):
    with FileLock(archive.with_suffix(".lock")):
        if not archive.exists():
            created = bootstrap.bootstrap_debian(folder, sources)
            moved = shutil.move(created, archive.with_suffix(".part"))
            Path(moved).rename(archive)
    return archive


if __name__ == "__main__":
    archive = Path(sys.argv.pop(1))
    base_image.bootstrap_debian = once
    main()
