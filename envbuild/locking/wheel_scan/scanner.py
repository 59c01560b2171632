"""Find the GPU code in a wheel and the CUDA libraries that it needs, without downloading it.

Most wheels have no GPU code, and must cost next to nothing. So the work grows in steps: the list of
files, the start of the largest binaries, and only then the kernels.
"""

import posixpath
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
_CACHE_VERSION = 3
# Some wheels with libraries are tagged as pure Python, but such a wheel is not small.
_MIN_MISLABELLED_BYTES = 2**20
# Kernels make a binary large, so only the largest ones are looked at.
_FIRST_BINARIES = 3
_SAMPLE_BINARIES = 24
_THOROUGH_BINARIES = 256
_MAX_DIRECTORY_BYTES = 2**25
_LARGE_BINARY_BYTES = 40 * 2**20
_SHARED_LIBRARY = re.compile(r"\.so(\.[0-9]+)*\Z")
_MENTIONS_CUDA = re.compile(r"cuda|nvidia|gpu|cu1[0-9]", re.IGNORECASE)
_DESCRIBING_FIELD = re.compile(
    r"^(?:Name|Version|Summary|Keywords|Classifier|Requires-Dist): (?!.*extra *==).*", re.MULTILINE
)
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
        scan = _read_and_cache(file, indexes, _scan_first_kernels)
    return read_on(file, indexes, scan, scan.unfinished) if thorough else scan


def read_on(
    file: IndexFile, indexes: PackageIndexes, scan: WheelScan, paths: Collection[str]
) -> WheelScan:
    """Add all the kernels of some binaries to a wheel's ``scan``, if that is within the limit."""
    if not paths:
        return scan
    longer = _read_and_cache(file, indexes, partial(_scan_all_kernels, scan=scan, paths=set(paths)))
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
            scan = read(wheel, _list_members(wheel))
    except UnavailableError as error:
        return WheelScan(error=error.message)
    except _DAMAGE as error:
        return WheelScan(error=f"{file.name} cannot be read: {error}.")
    path = _cache_path(file.sha256)
    if path:
        with suppress(OSError):
            write_atomic(path, msgspec.json.encode(scan))
    return scan


def _list_members(wheel: IO[bytes]) -> list[zipfile.ZipInfo]:
    """Return the files in a wheel, largest first."""
    with zipfile.ZipFile(_ShortReads(wheel)) as archive:
        return sorted(archive.infolist(), key=lambda member: -member.file_size)


class _ShortReads:
    """A file that refuses huge reads. ``zipfile`` reads a directory of any size in one piece."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell

    def read(self, size: int = -1) -> bytes:
        if size > _MAX_DIRECTORY_BYTES:
            raise zipfile.BadZipFile("its list of files is too long")
        return self._file.read(size)


def _scan_first_kernels(wheel: IO[bytes], members: Sequence[zipfile.ZipInfo]) -> WheelScan:
    bundled = set()
    candidates = []
    for member in members:
        name = posixpath.basename(member.filename)
        if CUDA_LIBRARY_NAME.fullmatch(name):
            bundled.add(name)
        elif _may_be_binary(member):
            candidates.append(member)

    budget = ReadBudget(SAMPLE_LIMIT)
    scans = [_start_scan(wheel, member, budget) for member in candidates[:_FIRST_BINARIES]]
    uses_cuda = (
        bool(bundled)
        or any(scan.suggests_kernels or scan.tables.libraries for scan in scans)
        or any(_MENTIONS_CUDA.search(posixpath.basename(member.filename)) for member in candidates)
        or (bool(candidates) and _metadata_mentions_cuda(wheel, members, budget))
    )
    unread = []
    if uses_cuda:
        for member in candidates[_FIRST_BINARIES:_SAMPLE_BINARIES]:
            scans.append(_start_scan(wheel, member, budget))
        unread = [member.filename for member in candidates[_SAMPLE_BINARIES:]]

    # The smallest come first, so that one huge binary does not use up the budget of the others.
    for scan in reversed(scans):
        is_suspect = uses_cuda or scan.member.compress_size > _LARGE_BINARY_BYTES
        if scan.suggests_kernels or (is_suspect and scan.may_have_kernels):
            scan.read_first_kernels()
            if scan.may_have_kernels and scan.describe() is None:
                unread.append(scan.member.filename)
    return _add_binaries(
        WheelScan(bundled_libraries=tuple(sorted(bundled)), unread=tuple(unread)), scans
    )


def _scan_all_kernels(
    wheel: IO[bytes], members: Sequence[zipfile.ZipInfo], scan: WheelScan, paths: set[str]
) -> WheelScan:
    wanted = [member for member in members if member.filename in paths]
    download = sum(member.compress_size for member in wanted)
    if download > THOROUGH_LIMIT or len(wanted) > _THOROUGH_BINARIES:
        return scan
    budget = ReadBudget(THOROUGH_LIMIT)
    finished = []
    for member in wanted:
        binary = _start_scan(wheel, member, budget)
        if binary.may_have_kernels:
            binary.read_all_kernels()
        if binary.is_finished or not binary.may_have_kernels:
            finished.append(binary)
    finished_paths = {binary.member.filename for binary in finished}
    others = structs.replace(
        scan,
        binaries=tuple(binary for binary in scan.binaries if binary.path not in finished_paths),
        unread=tuple(path for path in scan.unread if path not in finished_paths),
    )
    return _add_binaries(others, finished)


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


def _add_binaries(wheel_scan: WheelScan, scans: Sequence[BinaryScan]) -> WheelScan:
    binaries = list(wheel_scan.binaries)
    linked = set(wheel_scan.linked_libraries)
    named = set(wheel_scan.loaded_libraries)
    for scan in scans:
        binary = scan.describe()
        if binary:
            binaries.append(binary)
        linked |= scan.tables.libraries
        # A binary that does not use CUDA may still name its libraries, as LLVM does.
        if binary or scan.tables.libraries:
            named |= scan.library_names
    bundled_stems = set(map(library_stem, wheel_scan.bundled_libraries))

    def keep_external(sonames: set[str]) -> tuple[str, ...]:
        return tuple(sorted(name for name in sonames if library_stem(name) not in bundled_stems))

    return structs.replace(
        wheel_scan,
        binaries=tuple(sorted(binaries, key=lambda binary: (-binary.size, binary.path))),
        linked_libraries=keep_external(linked),
        loaded_libraries=keep_external(named - linked),
    )


def _cache_path(sha256: str | None) -> Path | None:
    # The hash comes from the index, and must not be able to name another folder.
    if not re.fullmatch(r"[0-9a-f]{64}", sha256 or ""):
        return None
    return cache_dir("metadata") / f"kernels-{_CACHE_VERSION}-{sha256}.json"
