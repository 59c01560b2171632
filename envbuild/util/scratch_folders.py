"""Create temporary folders in envbuild's cache.

If a process is killed before it removes its folder, a later envbuild process removes it.
"""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from envbuild.util.mutexes import hold_mutex, try_lock_file
from envbuild.util.paths import SCRATCH_PREFIX, cache_dir

_MUTEX = "scratch"
# The process that uses a folder keeps this file in it locked.
_OWNER_FILE = ".held"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Create an empty private folder in ``parent`` or the cache, and remove it after the block."""
    parent = parent or cache_dir("work")
    remove_abandoned_scratch(parent)
    with ExitStack() as stack:
        # The mutex keeps the new folder from looking abandoned before its file is locked.
        with hold_mutex(_MUTEX, fcntl.LOCK_SH):
            folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            owner_file = stack.enter_context((folder / _OWNER_FILE).open("a"))
            fcntl.flock(owner_file, fcntl.LOCK_EX)
        (folder / "files").mkdir()
        yield folder / "files"


def remove_abandoned_scratch(parent: Path | None = None) -> None:
    """Remove the temporary folders that killed processes left in ``parent`` or the cache."""
    parent = parent or cache_dir("work")
    with hold_mutex(_MUTEX, fcntl.LOCK_EX):
        for folder in parent.glob(f"{SCRATCH_PREFIX}*"):
            with suppress(OSError), (folder / _OWNER_FILE).open("a") as owner_file:
                if try_lock_file(owner_file):
                    shutil.rmtree(folder, ignore_errors=True)
