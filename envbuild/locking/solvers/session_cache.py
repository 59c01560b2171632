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
    """A cache folder for uv that lasts only as long as this object, so that nothing goes stale."""

    def __init__(self, indexes: PackageIndexes) -> None:
        self._indexes = indexes
        self._folder: Path | None = None
        self._mutex = threading.Lock()

    def find_uv_options(self) -> list[str] | None:
        """Return the options that make uv use the cache, or None if it is not worth having.

        They name the default index, so the environment must not.
        """
        if self._indexes.uncacheable_pages < _MIN_PAGES:
            return None
        with self._mutex:
            if self._folder is None:
                self._folder = self._create_folder()
        return [f"--config-file={self._folder / 'uv.toml'}", f"--cache-dir={self._folder / 'uv'}"]

    def _create_folder(self) -> Path:
        cleanup = ExitStack()
        # Only this user can read the folder, which matters because the URL may have a login.
        folder = cleanup.enter_context(scratch_folder())
        weakref.finalize(self, cleanup.close)
        lines = [
            "[[index]]",
            f"url = {json.dumps(self._indexes.index_urls[-1], ensure_ascii=False)}",
            "default = true",
            f'cache-control = {{ api = "{_CACHE_CONTROL}", files = "{_CACHE_CONTROL}" }}',
        ]
        (folder / "uv.toml").write_text("\n".join(lines), "utf-8")
        return folder
