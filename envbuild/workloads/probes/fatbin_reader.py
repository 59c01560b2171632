"""Read which GPU architectures a library contains code for.

GPU code is stored in fat binaries, whose layout NVIDIA does not document. The layout is described
in ZLUDA (cuda_types/src/dark_api.rs) and in nvopen-tools (fatbin/FORMAT_SPECIFICATION.md). This
module reads only their headers, which are never compressed.
"""

import collections
import struct

from .elf import MalformedElfError

MYPY = False
if MYPY:
    from typing import Any, Dict, FrozenSet, Iterator, List, Optional, Set, Tuple

    from .elf import ElfFile

    # For each set of targets, the number of fat binaries that have exactly that set.
    TargetSetCounts = Dict[FrozenSet[str], int]

_MAGIC = struct.pack("<I", 0xBA55ED50)
_SECTION_NAME = b".nv_fatbin"
_FATBIN_HEADER = struct.Struct("<6xHQ")
_ENTRY_HEADER = struct.Struct("<H2xIQ8xHHI8xQ")
_KIND_PTX, _KIND_SASS = 1, 2
# "a" code runs on one architecture only, and "f" code on one family.
_SUFFIX_BY_FLAG = {0x100000: "a", 0x200000: "f"}
_SUFFIX_FLAGS = 0x300000
# The upper limit is far beyond any GPU. A number outside these limits means damage.
_MIN_SM, _MAX_SM = 10, 999

# Thresholds for _find_main_targets, as fractions of the number of fat binaries in a library.
_MIN_GENERAL_SHARE = 0.25
_MIN_EXACT_SHARE = 0.1
_MIN_COMPATIBLE_SHARE = 0.5


def read_gpu_targets(library):
    # type: (ElfFile) -> Dict[str, Any]
    """Return the GPU architectures that a library has code for, such as sm_75 or compute_90.

    In the result, ``targets`` lists all the architectures, and ``kernels`` lists those that most of
    the library was compiled for. ``ptx`` gives the newest version of the PTX language for each
    architecture that has PTX.
    """
    counts = collections.Counter()  # type: collections.Counter[FrozenSet[str]]
    all_targets = set()  # type: Set[str]
    ptx_versions = {}  # type: Dict[str, Tuple[int, int]]
    section_start, section_end = library.section_range(_SECTION_NAME)
    for start, end in _find_fat_binaries(library.data, section_start, section_end):
        targets = set()
        for target, ptx_version in _read_entries(library.data, start, end):
            targets.add(target)
            if ptx_version:
                ptx_versions[target] = max(ptx_version, ptx_versions.get(target, ptx_version))
        if targets:
            counts[frozenset(targets)] += 1
            all_targets.update(targets)
    return {
        "targets": sorted(all_targets),
        "kernels": _find_main_targets(counts),
        "ptx": {target: "%d.%d" % version for target, version in ptx_versions.items()},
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
    # type: (Any, int, int) -> Iterator[Tuple[str, Optional[Tuple[int, int]]]]
    """Yield the GPU architecture and PTX version of each piece of code (entry) in a fat binary.

    The entries lie between the offsets ``position`` and ``end`` in ``data``. Examples of what is
    yielded are ``("compute_80", (7, 0))`` for PTX, and ``("sm_80", None)`` for machine code.
    """
    while position < end:
        if position + _ENTRY_HEADER.size > end:
            raise MalformedElfError("a kernel runs past the end of its fat binary")
        fields = _ENTRY_HEADER.unpack_from(data, position)
        kind, header_size, body_size, ptx_minor, ptx_major, sm, flags = fields
        position += header_size + body_size
        if header_size < _ENTRY_HEADER.size or position > end:
            raise MalformedElfError("a kernel runs past the end of its fat binary")
        if kind not in (_KIND_PTX, _KIND_SASS):
            continue
        if not _MIN_SM <= sm <= _MAX_SM:
            raise MalformedElfError("a kernel has an impossible architecture (sm_%d)" % sm)
        architecture = "%d%s" % (sm, _SUFFIX_BY_FLAG.get(flags & _SUFFIX_FLAGS, ""))
        if kind == _KIND_PTX:
            yield "compute_" + architecture, (ptx_major, ptx_minor)
        else:
            yield "sm_" + architecture, None
