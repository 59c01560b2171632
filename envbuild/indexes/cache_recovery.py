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
    """Run uv or rattler, and retry with an empty cache if it fails for no known reason.

    ``run`` takes the path of a cache folder, runs the tool and returns the finished process. It is
    first called with envbuild's cache folder named ``cache_name``. If only the retry succeeds, that
    folder must be damaged, so it is deleted.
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
