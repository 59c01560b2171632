"""Keep what was read from the Python indexes, so that several locks need not read it again."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from envbuild.indexes.python_index import IndexFile


@dataclass(eq=False, repr=False)
class PageCache:
    """The index pages that have been read. They never expire, so keep this for one command only."""

    files: dict[str, list["IndexFile"]] = field(default_factory=dict)
    """The files on each remote page, by the page's URL."""
    uncacheable_pages: int = 0
    """How many of the default index's pages had no header that allows caching."""
    uv_folders: dict[str, Path] = field(default_factory=dict)
    """For each default index, the folder with uv's copy of its pages. See ``session_cache.py``."""
