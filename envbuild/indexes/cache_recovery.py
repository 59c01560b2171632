"""Running uv and rattler, which fail for ever on a damaged file in their caches."""

import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from envbuild.indexes.download_errors import find_download_hint
from envbuild.util import home

_ANSWER = re.compile(r"No solution found|Cannot solve|HTTP status|error sending request")


def run_with_cache_recovery(
    name: str, run: Callable[[Path], subprocess.CompletedProcess[str]]
) -> subprocess.CompletedProcess[str]:
    """After an unexplained failure, try an empty cache, and if that helps, empty this one."""
    cache = home.cache_dir(name)
    result = run(cache)
    if result.returncode == 0 or _ANSWER.search(result.stderr) or find_download_hint(result.stderr):
        return result
    with home.scratch() as folder:
        result = run(folder / "empty")
        if result.returncode == 0:
            with suppress(OSError):
                cache.rename(folder / "damaged")
    return result


with_cache = run_with_cache_recovery  # ALIAS
