"""Remove all traces of when a step ran and where its wheels came from.

Usage: normalize_files.py <STAMP

Everything that has changed since the file STAMP was written gets the time SOURCE_DATE_EPOCH.
"""

import os
import sys
from collections.abc import Iterator

EPOCH = int(os.environ["SOURCE_DATE_EPOCH"])
# The first records a wheel's time. The second records its URL, unless it came from a folder.
ORIGIN_FILES = ("uv_cache.json", "direct_url.json")


def find_changed_paths(folder: str, since: int, mounts: set[str]) -> Iterator[str]:
    """Yield the paths that changed at or after a time, children first. Mounts are skipped."""
    for entry in list(os.scandir(folder)):
        if entry.path not in mounts:
            if entry.is_dir(follow_symlinks=False):
                yield from find_changed_paths(entry.path, since, mounts)
            if entry.stat(follow_symlinks=False).st_ctime_ns >= since:
                yield entry.path


def remove_origin_files(dist_info: str) -> None:
    """Remove the origin files from a .dist-info folder, and from its RECORD."""
    present = [name for name in ORIGIN_FILES if os.path.isfile(f"{dist_info}/{name}")]
    if not present or not os.path.isfile(f"{dist_info}/RECORD"):
        return
    row_prefixes = tuple(os.fsencode(f"{os.path.basename(dist_info)}/{name},") for name in present)
    with open(f"{dist_info}/RECORD", "r+b") as record:
        other_rows = [row for row in record if not row.startswith(row_prefixes)]
        record.seek(0)
        record.writelines(other_rows)
        record.truncate()
    for name in present:
        os.unlink(f"{dist_info}/{name}")


def normalize(root: str, since: int, mounts: set[str]) -> None:
    """Normalise every path under ``root`` that changed at or after a time."""
    paths = list(find_changed_paths(root, since, mounts))
    # This rewrites RECORD files, so it must come before their times are set.
    for path in paths:
        if path.endswith(".dist-info"):
            remove_origin_files(path)
    for path in filter(os.path.lexists, paths):
        os.utime(path, (EPOCH, EPOCH), follow_symlinks=False)


def main() -> None:
    since = os.fstat(sys.stdin.fileno()).st_mtime_ns
    with open("/proc/self/mounts", errors="surrogateescape") as table:
        mounts = {line.split()[1] for line in table}
    normalize("/", since, mounts)


if __name__ == "__main__":
    main()
