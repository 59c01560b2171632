"""Keep uv from downloading the same pages for every solve, if an index does not allow caching.

Many mirrors send no ``Cache-Control`` header. uv then fetches every page and every wheel's metadata
again for each solve, and a lock takes several solves.
"""

import json
import threading
import weakref
from contextlib import ExitStack
from pathlib import Path

from envbuild.indexes.python_index import PackageIndexes
from envbuild.util.scratch_folders import scratch_folder

# A smaller request is solved quickly anyway.
_MIN_PAGES = 30
_CACHE_CONTROL = "max-age=86400"


class SessionCache:
    """A cache folder for uv that lasts only as long as envbuild's own copy of the pages."""

    def __init__(self, indexes: PackageIndexes) -> None:
        self._indexes = indexes
        self._mutex = threading.Lock()

    def find_uv_options(self) -> list[str] | None:
        """Return the options that make uv use the cache, or None if it is not worth having.

        They name the default index, so the environment must not.
        """
        pages = self._indexes.pages
        if pages.uncacheable_pages < _MIN_PAGES or not self._indexes.index_urls:
            return None
        index_url = self._indexes.index_urls[-1]
        with self._mutex:
            if index_url not in pages.uv_folders:
                pages.uv_folders[index_url] = self._create_folder(index_url)
        folder = pages.uv_folders[index_url]
        return [f"--config-file={folder / 'uv.toml'}", f"--cache-dir={folder / 'uv'}"]

    def _create_folder(self, index_url: str) -> Path:
        cleanup = ExitStack()
        # Only this user can read the folder, which matters because the URL may have a login.
        folder = cleanup.enter_context(scratch_folder())
        weakref.finalize(self._indexes.pages, cleanup.close)
        lines = [
            "[[index]]",
            f"url = {json.dumps(index_url, ensure_ascii=False)}",
            "default = true",
            f'cache-control = {{ api = "{_CACHE_CONTROL}", files = "{_CACHE_CONTROL}" }}',
        ]
        (folder / "uv.toml").write_text("\n".join(lines), "utf-8")
        return folder
