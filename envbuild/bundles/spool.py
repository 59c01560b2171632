"""Temporary copies of a bundle's large files, which would take too much memory."""

import weakref
from contextlib import ExitStack
from functools import cached_property
from itertools import count
from pathlib import Path

from envbuild.util import home

MAX_IN_MEMORY = 2**20
"""A larger file is kept on disk."""


class Spool:
    """A private folder that is made when it is first needed, and lasts as long as this object."""

    def __init__(self) -> None:
        self._numbers = count()

    def new_path(self) -> Path:
        return self._folder / str(next(self._numbers))

    @cached_property
    def _folder(self) -> Path:
        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close)
        return cleanup.enter_context(home.scratch())
