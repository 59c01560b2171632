"""Recover from a damaged file in uv's or rattler's cache, which would make every run fail."""

import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from envbuild.indexes.download_errors import is_explained_failure
from envbuild.util.paths import cache_dir
from envbuild.util.scratch_folders import scratch_folder


def run_with_cache_recovery(
    cache_name: str, run: Callable[[Path], subprocess.CompletedProcess[str]]
) -> subprocess.CompletedProcess[str]:
    """Call ``run`` with the path of the cache folder ``cache_name``, and return its result.

    If the command fails for no known reason, call ``run`` again with an empty folder. If the second
    call succeeds, the original cache must be damaged, so delete it.
    """
    cache = cache_dir(cache_name)
    result = run(cache)
    if result.returncode == 0 or is_explained_failure(result.stderr):
        return result
    with scratch_folder() as scratch:
        result = run(scratch / "empty")
        if result.returncode == 0:
            # Renaming is atomic, and the scratch folder is deleted at the end of the block.
            with suppress(OSError):
                cache.rename(scratch / "damaged")
    return result
