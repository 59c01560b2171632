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
def scratch_folder() -> Iterator[Path]:
    """Create an empty private folder, and remove it at the end of the block."""
    remove_abandoned_scratch()
    with ExitStack() as stack:
        # The mutex keeps the new folder from looking abandoned before its file is locked.
        with hold_mutex(_MUTEX, fcntl.LOCK_SH):
            folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=cache_dir("work")))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            owner_file = stack.enter_context((folder / _OWNER_FILE).open("a"))
            fcntl.flock(owner_file, fcntl.LOCK_EX)
        (folder / "files").mkdir()
        yield folder / "files"


def remove_abandoned_scratch() -> None:
    """Remove the temporary folders that killed envbuild processes left in the cache."""
    with hold_mutex(_MUTEX, fcntl.LOCK_EX):
        for folder in cache_dir("work").glob(f"{SCRATCH_PREFIX}*"):
            with suppress(OSError), (folder / _OWNER_FILE).open("a") as owner_file:
                if try_lock_file(owner_file):
                    shutil.rmtree(folder, ignore_errors=True)
