"""Keep temporary copies of a bundle's large files on disk instead of in memory."""

import weakref
from contextlib import ExitStack
from functools import cached_property
from itertools import count
from pathlib import Path

from envbuild.util.scratch_folders import scratch_folder

MAX_IN_MEMORY = 2**20
"""The size in bytes of the largest file that is kept in memory."""


class Spool:
    """A temporary folder that is created on first use, and deleted together with this object."""

    def __init__(self) -> None:
        self._numbers = count()

    def new_path(self) -> Path:
        """Return an unused path in the folder."""
        return self._folder / str(next(self._numbers))

    @cached_property
    def _folder(self) -> Path:
        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close)
        return cleanup.enter_context(scratch_folder())
