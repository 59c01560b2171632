"""envbuild, for engines that share a bootstrap: ``python bootstrapped.py ARCHIVE ARGUMENT...``

The first to need the base unpacks Debian's packages, and keeps the result as ARCHIVE. Each engine
imports it and installs the packages as usual.
"""

import shutil
import sys
from pathlib import Path

from filelock import FileLock

from envbuild.cli.app import main
from envbuild.image import bootstrap
from envbuild.image.bootstrap import write_unpacked_system


def once(packages, script, destination):
    with FileLock(archive.with_suffix(".lock")):
        if not archive.exists():
            write_unpacked_system(packages, script, archive.with_suffix(".part"))
            archive.with_suffix(".part").rename(archive)
    shutil.copy2(archive, destination)


if __name__ == "__main__":
    archive = Path(sys.argv.pop(1))
    bootstrap.write_unpacked_system = once
    main()
