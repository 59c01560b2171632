"""Choose which of a wheel's files to read, and how far.

Most wheels have no GPU code, and must cost next to nothing. So the work grows in steps: the list of
files, the start of the largest binaries, and only then the kernels.
"""

import posixpath
import re
import zipfile
from collections.abc import Callable, Sequence
from typing import IO

from msgspec import structs

from envbuild.locking.wheel_scan.binary_scan import BinaryScan
from envbuild.locking.wheel_scan.elf_head import CUDA_LIBRARY_NAME
from envbuild.locking.wheel_scan.member_stream import MemberStream, ReadBudget
from envbuild.matrix.tables import library_stem
from envbuild.model.gpu_binary import WheelScan

SAMPLE_LIMIT = 96 * 2**20
"""The most that is downloaded of a wheel to see its first kernels."""
THOROUGH_LIMIT = 512 * 2**20
"""The most that is downloaded of a wheel to see all its kernels."""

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


def list_members(wheel: IO[bytes]) -> list[zipfile.ZipInfo]:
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


def scan_first_kernels(wheel: IO[bytes], members: Sequence[zipfile.ZipInfo]) -> WheelScan:
    """Read the first kernels of each binary that may have any. ``members`` are largest first."""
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
            unread.append(scan.member.filename)
    return _add_binaries(
        WheelScan(bundled_libraries=tuple(sorted(bundled)), unread=tuple(unread)), scans
    )


def scan_more_kernels(
    wheel: IO[bytes],
    members: Sequence[zipfile.ZipInfo],
    scan: WheelScan,
    paths: set[str],
    until: Callable[[WheelScan], bool],
) -> WheelScan:
    """Add the kernels at ``paths`` to ``scan``, up to their end or until ``until`` is true."""
    wanted = [member for member in members if member.filename in paths]
    download = sum(member.compress_size for member in wanted)
    if download > THOROUGH_LIMIT or len(wanted) > _THOROUGH_BINARIES:
        return scan
    budget = ReadBudget(THOROUGH_LIMIT)
    for member in reversed(wanted):
        binary = _start_scan(wheel, member, budget)
        has_more = True
        while has_more:
            has_more = binary.may_have_kernels and binary.read_more_kernels()
            longer = _add_binaries(scan, [binary])
            if until(longer):
                return longer
        scan = longer
    return scan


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
    """Return ``wheel_scan`` with what was read of some binaries, in place of what it had."""
    binaries = {binary.path: binary for binary in wheel_scan.binaries}
    unread = dict.fromkeys(wheel_scan.unread)
    linked = set(wheel_scan.linked_libraries)
    named = set(wheel_scan.loaded_libraries)
    for scan in scans:
        binary = scan.describe()
        if binary:
            binaries[binary.path] = binary
        if binary or not scan.may_have_kernels:
            unread.pop(scan.member.filename, None)
        linked |= scan.tables.libraries
        # A binary that does not use CUDA may still name its libraries, as LLVM does.
        if binary or scan.tables.libraries:
            named |= scan.library_names
    bundled_stems = set(map(library_stem, wheel_scan.bundled_libraries))

    def keep_external(sonames: set[str]) -> tuple[str, ...]:
        return tuple(sorted(name for name in sonames if library_stem(name) not in bundled_stems))

    return structs.replace(
        wheel_scan,
        binaries=tuple(sorted(binaries.values(), key=lambda binary: (-binary.size, binary.path))),
        unread=tuple(unread),
        linked_libraries=keep_external(linked),
        loaded_libraries=keep_external(named - linked),
    )
