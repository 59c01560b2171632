"""Find the GPU code in a wheel and the CUDA libraries that it needs, without downloading it."""

import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import msgspec
from msgspec import structs

from envbuild.indexes.python_index import IndexFile, PackageIndexes
from envbuild.locking.wheel_scan.archive_scan import (
    THOROUGH_LIMIT,
    list_members,
    scan_first_kernels,
    scan_more_kernels,
)
from envbuild.model.gpu_binary import WheelScan
from envbuild.util.errors import UnavailableError
from envbuild.util.file_writing import write_atomic
from envbuild.util.paths import cache_dir

# Change this whenever the same wheel would give another result.
_CACHE_VERSION = 4
# Some wheels with libraries are tagged as pure Python, but such a wheel is not small.
_MIN_MISLABELLED_BYTES = 2**20
# zipfile raises most of these for one kind of damaged directory or another.
_DAMAGE = (zipfile.BadZipFile, zlib.error, NotImplementedError, ValueError, OverflowError, OSError)

_ArchiveReader = Callable[[IO[bytes], Sequence[zipfile.ZipInfo]], WheelScan]


def scan_wheel(file: IndexFile, indexes: PackageIndexes, *, thorough: bool = False) -> WheelScan:
    """Return what a wheel's binaries show. The result is cached by the wheel's hash.

    By default only the first kernels of each binary are read. With ``thorough`` all of them are, if
    that is within the limit. A wheel that is damaged or out of reach gives an ``error``.
    """
    is_pure = all(tag.platform == "any" for tag in file.tags)
    is_small = file.size is not None and file.size < _MIN_MISLABELLED_BYTES
    if not file.tags or (is_pure and is_small):
        return WheelScan()
    scan = find_cached_scan(file.sha256)
    if scan is None:
        scan = _read_and_cache(file, indexes, scan_first_kernels)
    return read_on(file, indexes, scan, scan.unfinished) if thorough else scan


def read_on(
    file: IndexFile,
    indexes: PackageIndexes,
    scan: WheelScan,
    paths: Collection[str],
    until: Callable[[WheelScan], bool] = lambda _: False,
) -> WheelScan:
    """Add the rest of some binaries' kernels to a wheel's ``scan``, if that is within the limit.

    The reading stops early once ``until`` is true of the result.
    """
    if not paths:
        return scan
    read = partial(scan_more_kernels, scan=scan, paths=set(paths), until=until)
    longer = _read_and_cache(file, indexes, read)
    return structs.replace(scan, error=longer.error) if longer.error else longer


def find_cached_scan(sha256: str | None) -> WheelScan | None:
    """Return all that has been read of the wheel with this hash, or None if nothing has."""
    path = _cache_path(sha256)
    if path:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(path.read_bytes(), type=WheelScan)
    return None


def _read_and_cache(file: IndexFile, indexes: PackageIndexes, read: _ArchiveReader) -> WheelScan:
    try:
        # A server without range requests sends the whole wheel.
        with indexes.http.open(file.url, file.size, THOROUGH_LIMIT) as wheel:
            scan = read(wheel, list_members(wheel))
    except UnavailableError:
        # The message would name the URL, and this text can end up in a lock.
        return WheelScan(error=f"{file.name} could not be read from its server.")
    except _DAMAGE as error:
        return WheelScan(error=f"{file.name} cannot be read: {error}.")
    path = _cache_path(file.sha256)
    if path:
        with suppress(OSError):
            write_atomic(path, msgspec.json.encode(scan))
    return scan


def _cache_path(sha256: str | None) -> Path | None:
    # The hash comes from the index, and must not be able to name another folder.
    if not re.fullmatch(r"[0-9a-f]{64}", sha256 or ""):
        return None
    return cache_dir("metadata") / f"kernels-{_CACHE_VERSION}-{sha256}.json"
