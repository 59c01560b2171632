"""Find the GPU code in a wheel and the CUDA libraries that it needs, without downloading it.

Most wheels have no GPU code, and must cost next to nothing. So the work grows in steps: the list of
files, the start of the largest binaries, and only then the kernels.
"""

import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec

from envbuild.indexes.python_index import IndexFile, PackageIndexes
from envbuild.locking.wheel_scan.binary_scan import BinaryScan
from envbuild.locking.wheel_scan.elf_head import CUDA_LIBRARY_NAME
from envbuild.locking.wheel_scan.member_stream import MemberStream, ReadBudget
from envbuild.matrix.tables import library_stem
from envbuild.model.gpu_binary import WheelScan
from envbuild.util.errors import UnavailableError
from envbuild.util.file_writing import write_atomic
from envbuild.util.paths import cache_dir

SAMPLE_LIMIT = 96 * 2**20
"""The most that is downloaded of a wheel to see its first kernels."""
THOROUGH_LIMIT = 512 * 2**20
"""The most that is downloaded of a wheel to see all its kernels."""

# Change this whenever the same wheel would give another result.
_CACHE_VERSION = 1
# Some wheels with libraries are tagged as pure Python, but such a wheel is not small.
_MIN_MISLABELLED_BYTES = 2**20
# Kernels make a binary large, so only the largest ones are looked at.
_FIRST_BINARIES = 3
_SAMPLE_BINARIES = 24
_THOROUGH_BINARIES = 256
_LARGE_BINARY_BYTES = 40 * 2**20
_SHARED_LIBRARY = re.compile(r"\.so(\.[0-9]+)*\Z")
_MENTIONS_CUDA = re.compile(r"cuda|nvidia|gpu|cu1[0-9]", re.IGNORECASE)
_DESCRIBING_FIELD = re.compile(
    r"^(?:Name|Version|Summary|Keywords|Classifier|Requires-Dist): (?!.*extra *==).*", re.MULTILINE
)
# zipfile raises most of these for one kind of damaged directory or another.
_DAMAGE = (zipfile.BadZipFile, zlib.error, NotImplementedError, ValueError, OverflowError, OSError)


def scan_wheel(file: IndexFile, indexes: PackageIndexes, *, thorough: bool = False) -> WheelScan:
    """Return what a wheel's binaries show. The result is cached by the wheel's hash.

    By default only the first kernels of each binary are read. With ``thorough`` all of them are, up
    to a limit. A wheel that is damaged or out of reach gives a result with an ``error``.
    """
    if not file.tags:
        return WheelScan()
    is_pure = all(tag.platform == "any" for tag in file.tags)
    if is_pure and file.size is not None and file.size < _MIN_MISLABELLED_BYTES:
        return WheelScan()
    cached = find_cached_scan(file.sha256, thorough=thorough)
    if cached is not None:
        return cached

    try:
        # A server without range requests sends the whole wheel.
        with indexes.http.open(file.url, file.size, THOROUGH_LIMIT) as wheel:
            scan = _scan_archive(wheel, thorough)
    except UnavailableError as error:
        return WheelScan(error=error.message)
    except _DAMAGE as error:
        return WheelScan(error=f"{file.name} cannot be read: {error}")
    path = _cache_path(file.sha256, thorough=thorough or scan.is_complete)
    if path:
        write_atomic(path, msgspec.json.encode(scan))
    return scan


def find_cached_scan(sha256: str | None, *, thorough: bool = False) -> WheelScan | None:
    """Return the best result of ``scan_wheel`` that is cached for a wheel, if there is one."""
    paths = [_cache_path(sha256, thorough=True), _cache_path(sha256, thorough)]
    for path in filter(None, paths):
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(path.read_bytes(), type=WheelScan)
    return None


def _scan_archive(wheel: IO[bytes], thorough: bool) -> WheelScan:
    with zipfile.ZipFile(wheel) as archive:
        members = archive.infolist()
    bundled = set()
    candidates = []
    for member in sorted(members, key=lambda member: -member.file_size):
        name = posixpath.basename(member.filename)
        if CUDA_LIBRARY_NAME.fullmatch(name):
            bundled.add(name)
        elif _may_be_binary(member):
            candidates.append(member)

    budget = ReadBudget(THOROUGH_LIMIT if thorough else SAMPLE_LIMIT)
    scans = [_start_scan(wheel, member, budget) for member in candidates[:_FIRST_BINARIES]]
    uses_cuda = (
        bool(bundled)
        or any(scan.suggests_kernels or scan.tables.libraries for scan in scans)
        or any(_MENTIONS_CUDA.search(posixpath.basename(member.filename)) for member in candidates)
        or (bool(candidates) and _metadata_mentions_cuda(wheel, members, budget))
    )
    unread = []
    if uses_cuda:
        count = _THOROUGH_BINARIES if thorough else _SAMPLE_BINARIES
        scans += [_start_scan(wheel, member, budget) for member in candidates[len(scans) : count]]
        unread = [member.filename for member in candidates[count:]]

    # The smallest come first, so that one huge binary does not use up the budget of the others.
    for scan in reversed(scans):
        # Without the names of its imports, only the rest of a binary shows whether it has kernels.
        is_suspect = uses_cuda or scan.member.compress_size > _LARGE_BINARY_BYTES
        if not (scan.suggests_kernels or (is_suspect and not scan.tables.has_names)):
            continue
        if thorough:
            scan.read_all_kernels()
        else:
            scan.read_first_kernels()
        if not scan.is_finished and scan.describe() is None:
            unread.append(scan.member.filename)
    return _summarize(scans, bundled, unread)


def _may_be_binary(member: zipfile.ZipInfo) -> bool:
    name = posixpath.basename(member.filename)
    if _SHARED_LIBRARY.search(name):
        return True
    is_executable = bool(member.external_attr >> 16 & 0o111)
    return is_executable and "." not in name and member.file_size > 0


def _start_scan(wheel: IO[bytes], member: zipfile.ZipInfo, budget: ReadBudget) -> BinaryScan:
    scan = BinaryScan(wheel, member, budget)
    scan.read_tables()
    return scan


def _metadata_mentions_cuda(
    wheel: IO[bytes], members: Sequence[zipfile.ZipInfo], budget: ReadBudget
) -> bool:
    for member in members:
        is_top_level = member.filename.count("/") == 1
        if is_top_level and member.filename.endswith(".dist-info/METADATA") and member.file_size:
            text = MemberStream(wheel, member, budget).read().decode("utf-8", "replace")
            return any(map(_MENTIONS_CUDA.search, _DESCRIBING_FIELD.findall(text)))
    return False


def _summarize(scans: Sequence[BinaryScan], bundled: set[str], unread: Iterable[str]) -> WheelScan:
    binaries = []
    linked: set[str] = set()
    loaded: set[str] = set()
    for scan in scans:
        binary = scan.describe()
        if binary:
            binaries.append(binary)
        linked |= scan.tables.libraries
        loaded |= scan.library_names - scan.tables.libraries
    bundled_stems = set(map(library_stem, bundled))

    def keep_external(sonames: set[str]) -> tuple[str, ...]:
        return tuple(sorted(name for name in sonames if library_stem(name) not in bundled_stems))

    return WheelScan(
        binaries=tuple(binaries),
        linked_libraries=keep_external(linked),
        loaded_libraries=keep_external(loaded - linked),
        bundled_libraries=tuple(sorted(bundled)),
        unread=tuple(unread),
    )


def _cache_path(sha256: str | None, thorough: bool) -> Path | None:
    # The hash comes from the index, and must not be able to name another folder.
    if not re.fullmatch(r"[0-9a-f]{64}", sha256 or ""):
        return None
    depth = "all" if thorough else "first"
    return cache_dir("metadata") / f"kernels-{_CACHE_VERSION}-{depth}-{sha256}.json"
