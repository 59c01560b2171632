"""Read which GPU architectures a library contains code for.

GPU code is stored in fat binaries, whose layout NVIDIA does not document. The layout is described
in ZLUDA (cuda_types/src/dark_api.rs) and in nvopen-tools (fatbin/FORMAT_SPECIFICATION.md). This
module reads only their headers, which are never compressed. ``envbuild.nvidia.fatbin`` uses it for
the libraries in remote wheels too.
"""

import collections
import re
import struct

from .elf import MalformedElfError

MYPY = False
if MYPY:
    from typing import Any, Dict, FrozenSet, Iterable, Iterator, List, Optional, Set, Tuple

    from .elf import ElfFile

    # For each set of targets, the number of fat binaries that have exactly that set.
    TargetSetCounts = Dict[FrozenSet[str], int]

_MAGIC = struct.pack("<I", 0xBA55ED50)
_SECTION_NAME = b".nv_fatbin"
_FATBIN_HEADER = struct.Struct("<6xHQ")
ENTRY_HEADER = struct.Struct("<H2xIQ8xHHI8xQ")
_KIND_PTX, _KIND_SASS = 1, 2
_ZSTD_FLAG = 0x8000
# Machine code is an ELF file. Up to format 7, the CUDA version follows its type and machine, as 124
# for 12.4. These bytes are unchanged at the start of code that is compressed with LZ4.
_CUDA_IN_CUBIN = re.compile(b"\x7fELF\x02\x01\x01\x33\x07.{1,12}?\x00\xbe\x00(.)", re.DOTALL)
CUBIN_START_SIZE = 32
_FIRST_BLACKWELL_SM = 100
# "a" code runs on one architecture only, and "f" code on one family.
_SUFFIX_BY_FLAG = {0x100000: "a", 0x200000: "f"}
_SUFFIX_FLAGS = 0x300000
# The upper limit is far beyond any GPU. A number outside these limits means damage.
_MIN_SM, _MAX_SM = 10, 999

# Thresholds for _find_main_targets, as fractions of the number of fat binaries in a library.
_MIN_GENERAL_SHARE = 0.25
_MIN_EXACT_SHARE = 0.1
_MIN_COMPATIBLE_SHARE = 0.5

# A piece of code in a fat binary. PTX has a target such as "compute_80", and a ptx_version such as
# (7, 0). Machine code has a target such as "sm_80", and may show its compiler's CUDA version. Other
# kinds of code have no target.
Entry = collections.namedtuple("Entry", "size target ptx_version compiler zstd")


def read_gpu_targets(library):
    # type: (ElfFile) -> Dict[str, Any]
    """Return the GPU architectures that a library has code for, such as sm_75 or compute_90.

    In the result, ``targets`` lists all the architectures, and ``kernels`` lists those that most of
    the library was compiled for. ``ptx`` gives the newest version of the PTX language for each
    architecture that has PTX. ``envbuild.model.gpu_binary`` describes the other keys.
    """
    tally = TargetTally()
    section_start, section_end = library.section_range(_SECTION_NAME)
    for start, end in _find_fat_binaries(library.data, section_start, section_end):
        tally.add_fat_binary(_read_entries(library.data, start, end))
    return tally.summarize()


class TargetTally(object):
    """Counts the GPU architectures in a library's fat binaries."""

    def __init__(self):
        # type: () -> None
        self.count = 0
        self._counts = collections.Counter()  # type: collections.Counter[FrozenSet[str]]
        self._ptx_versions = {}  # type: Dict[str, Tuple[int, int]]
        self._compilers = set()  # type: Set[Tuple[int, int]]
        self._zstd_count = 0

    def add_fat_binary(self, entries):
        # type: (Iterable[Entry]) -> None
        """Count one fat binary, given its entries."""
        targets = set()
        has_zstd = False
        for entry in entries:
            has_zstd = has_zstd or entry.zstd
            if entry.compiler:
                self._compilers.add(entry.compiler)
            if entry.target:
                targets.add(entry.target)
            if entry.ptx_version:
                newest = self._ptx_versions.get(entry.target, entry.ptx_version)
                self._ptx_versions[entry.target] = max(entry.ptx_version, newest)
        if targets:
            self._counts[frozenset(targets)] += 1
            self.count += 1
            self._zstd_count += has_zstd

    def summarize(self):
        # type: () -> Dict[str, Any]
        """Return the architectures in the form that ``read_gpu_targets`` describes."""
        return {
            "targets": sorted({target for targets in self._counts for target in targets}),
            "kernels": _find_main_targets(self._counts),
            "ptx": {target: "%d.%d" % version for target, version in self._ptx_versions.items()},
            "fatbins": {" ".join(sorted(targets)): n for targets, n in self._counts.items()},
            "compiler": "%d.%d" % max(self._compilers) if self._compilers else None,
            "zstd": 2 * self._zstd_count > self.count,
        }


def _find_main_targets(counts):
    # type: (TargetSetCounts) -> List[str]
    """Return the GPU architectures that most of a library was compiled for.

    A library has one fat binary for each source file. ``counts`` gives the number of fat binaries
    that have each set of architectures. A few files may be compiled for extra GPUs, but that does
    not make the whole library run on those GPUs. For example, torch has a few files for sm_90a and
    sm_121a.
    """
    # Ignore the fat binaries that are only for specific GPUs, such as sm_90a, unless they make up
    # most of the library. They are optional fast paths: ONNX Runtime has hundreds for sm_90a alone.
    general_counts = {}
    for targets, count in counts.items():
        if not all(_has_suffix(target) for target in targets):
            general_counts[targets] = count
    if sum(general_counts.values()) >= _MIN_GENERAL_SHARE * sum(counts.values()):
        counts = general_counts

    total = float(sum(counts.values()))
    main_targets = []
    for target in {target for targets in counts for target in targets}:
        # Compatible targets count too. For example, old torch is compiled for sm_37, but the static
        # libraries from NVIDIA inside it are for sm_35.
        exact_share = _count_with_any(counts, {target}) / total
        compatible_share = _count_with_any(counts, _compatible_targets(target)) / total
        if exact_share > _MIN_EXACT_SHARE and compatible_share > _MIN_COMPATIBLE_SHARE:
            main_targets.append(target)
    return sorted(main_targets)


def _count_with_any(counts, wanted_targets):
    # type: (TargetSetCounts, Set[str]) -> int
    """Count the fat binaries that have code for at least one architecture in ``wanted_targets``.

    ``counts`` gives the number of fat binaries that have each set of architectures.
    """
    return sum(count for targets, count in counts.items() if targets & wanted_targets)


def _has_suffix(target):
    # type: (str) -> bool
    return target[-1] in _SUFFIX_BY_FLAG.values()


def _compatible_targets(target):
    # type: (str) -> Set[str]
    """Return the architectures whose code can be used in place of code for ``target``.

    For example, sm_82 gives sm_80, sm_81 and sm_82. PTX, and an architecture with a suffix such as
    sm_90a, give only ``target`` itself.
    """
    if not target.startswith("sm_") or _has_suffix(target):
        return {target}
    prefix, last_minor = target[:-1], int(target[-1])
    return {prefix + str(minor) for minor in range(last_minor + 1)}


def _find_fat_binaries(data, section_start, section_end):
    # type: (Any, int, int) -> Iterator[Tuple[int, int]]
    """Find each fat binary in a section of ``data``, and yield its start and end offsets.

    The start offset is just after the fat binary's header, where its first entry begins.
    """
    position = data.find(_MAGIC, section_start, section_end)
    while position >= 0:
        if position + _FATBIN_HEADER.size > section_end:
            raise MalformedElfError("a fat binary runs past the end of its section")
        header_size, body_size = _FATBIN_HEADER.unpack_from(data, position)
        end = position + header_size + body_size
        if header_size < _FATBIN_HEADER.size or end > section_end:
            raise MalformedElfError("a fat binary runs past the end of its section")
        yield position + header_size, end
        # There may be padding before the next one.
        position = data.find(_MAGIC, end, section_end)


def _read_entries(data, position, end):
    # type: (Any, int, int) -> Iterator[Entry]
    """Yield the entries of a fat binary, which lie between two offsets in ``data``."""
    while position < end:
        entry = parse_entry(data, position, end)
        position += entry.size
        yield entry


def parse_entry(data, position, end):
    # type: (Any, int, int) -> Entry
    """Read the header of the entry at ``position``, in a fat binary that ends at ``end``.

    ``data`` need contain only the first ``CUBIN_START_SIZE`` bytes of the code.
    """
    if position + ENTRY_HEADER.size > end:
        raise MalformedElfError("a kernel runs past the end of its fat binary")
    fields = ENTRY_HEADER.unpack_from(data, position)
    kind, header_size, body_size, minor, major, sm, flags = fields
    size = header_size + body_size
    if header_size < ENTRY_HEADER.size or position + size > end:
        raise MalformedElfError("a kernel runs past the end of its fat binary")
    if kind not in (_KIND_PTX, _KIND_SASS):
        return Entry(size, None, None, None, False)
    if not _MIN_SM <= sm <= _MAX_SM:
        raise MalformedElfError("a kernel has an impossible architecture (sm_%d)" % sm)
    architecture = "%d%s" % (sm, _SUFFIX_BY_FLAG.get(flags & _SUFFIX_FLAGS, ""))
    if kind == _KIND_PTX:
        return Entry(size, "compute_" + architecture, (major, minor), None, False)
    code = position + header_size
    compiler = _find_compiler(data[code : code + min(body_size, CUBIN_START_SIZE)], minor, sm)
    return Entry(size, "sm_" + architecture, None, compiler, bool(flags & _ZSTD_FLAG))


def _find_compiler(code_start, cubin_format, sm):
    # type: (bytes, int, int) -> Optional[Tuple[int, int]]
    """Return the oldest CUDA that can have compiled some machine code, if its header shows that."""
    # CUDA 12.8 brought format 8 for Blackwell, and CUDA 13 uses it for every GPU.
    if cubin_format == 8:
        return (12, 8) if sm >= _FIRST_BLACKWELL_SM else (13, 0)
    match = _CUDA_IN_CUBIN.search(code_start)
    return divmod(ord(match.group(1)), 10) if match else None
