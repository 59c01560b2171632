"""Find the files that receive this process's output, such as a log in the project's folder.

An example is ``run.log`` in ``envbuild certify > run.log``. Such a file changes on every run. If it
counted as a change to the project, no earlier result could be reused.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

FileId = tuple[int, int]
"""A file's device and inode number."""


def find_own_output_files() -> set[FileId]:
    """Return the files that this process's standard output or standard error is written to.

    This includes a file that another program writes the output to, as in ``| tee run.log``.
    """
    files = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            status = os.fstat(descriptor)
            files.add((status.st_dev, status.st_ino))
            if stat.S_ISFIFO(status.st_mode):
                files |= _find_files_written_by_readers(status)
    return files


def _find_files_written_by_readers(pipe: os.stat_result) -> set[FileId]:
    """Return the files that are being written by the processes that read from a pipe.

    An example is ``run.log`` in ``envbuild certify | tee run.log``. This needs Linux's ``/proc``.
    """
    files = set()
    for descriptors in Path("/proc").glob("[0-9]*/fd"):
        with suppress(OSError):
            if not os.path.samestat((descriptors / "0").stat(), pipe):
                continue
            for link in descriptors.iterdir():
                # The mode of the link says whether the file is open for writing.
                if link.lstat().st_mode & stat.S_IWUSR:
                    status = link.stat()
                    files.add((status.st_dev, status.st_ino))
    return files
