"""Which GPU architectures a library holds device code for.

NVIDIA does not document the layout. It is described in ZLUDA (cuda_types/src/dark_api.rs) and in
nvopen-tools (fatbin/FORMAT_SPECIFICATION.md). Only headers are read, and they are never compressed.
"""

import collections
import struct

from . import elf

MYPY = False
if MYPY:
    from typing import Any, Dict, Iterator, List, Optional, Set, Tuple

_MAGIC = struct.pack("<I", 0xBA55ED50)
_SECTION = b".nv_fatbin"
_PTX, _SASS = 1, 2
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_CONTAINER = struct.Struct("<6xHQ")
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")
# Far beyond any GPU, so that a damaged number is not taken for one.
_LARGEST_SM = 999


def read(library):
    # type: (elf.Elf) -> Dict[str, Any]
    """A library's targets, such as sm_75 or compute_90.

    ``targets`` has them all, ``kernels`` those that most of the library was compiled for, and
    ``ptx`` the newest version of the PTX language in it, for each target that has PTX.
    """
    groups = collections.Counter()  # type: collections.Counter[frozenset[str]]
    ptx = {}  # type: Dict[str, Tuple[int, int]]
    for start, stop in _containers(library.data, *library.section(_SECTION)):
        names = set()
        for name, language in _entries(library.data, start, stop):
            names.add(name)
            if language:
                ptx[name] = max(language, ptx.get(name, language))
        if names:
            groups[frozenset(names)] += 1
    return {
        "targets": sorted({name for group in groups for name in group}),
        "kernels": _of_most(groups),
        "ptx": {name: "%d.%d" % language for name, language in ptx.items()},
    }


def _of_most(groups):
    # type: (Dict[frozenset[str], int]) -> List[str]
    """Each source file becomes one fat binary, and votes for its targets.

    A few are compiled for more GPUs than the rest (torch has some for sm_90a and sm_121a), and
    those few do not make the library run there. Others are a fast path for one GPU (ONNX Runtime
    has hundreds for sm_90a alone), and have no say so long as a fair share of the library is
    general.
    """
    general = {g: n for g, n in groups.items() if not all(name[-1] in "af" for name in g)}
    voters = general if 4 * sum(general.values()) >= sum(groups.values()) else groups
    votes = collections.Counter()  # type: collections.Counter[str]
    for group, count in voters.items():
        votes.update(dict.fromkeys(group, count))
    total = sum(voters.values())
    # NVIDIA's static libraries may split the vote: theirs is sm_35, and old torch's own is sm_37.
    return sorted(
        name
        for name, count in votes.items()
        if 10 * count > total
        and 2 * sum(n for group, n in voters.items() if group & _as_good_as(name)) > total
    )


def _as_good_as(name):
    # type: (str) -> Set[str]
    """The target itself, and for plain SASS the earlier ones of its generation."""
    if not name.startswith("sm_") or name[-1] in "af":
        return {name}
    return {name[:-1] + str(minor) for minor in range(int(name[-1]) + 1)}


def _containers(data, position, end):
    # type: (Any, int, int) -> Iterator[Tuple[int, int]]
    """Where each fat binary's entries start and stop. There may be padding between two."""
    position = data.find(_MAGIC, position, end)
    while position >= 0:
        if position + _CONTAINER.size > end:
            raise elf.Malformed("a fat binary runs past the end of its section")
        header, size = _CONTAINER.unpack_from(data, position)
        stop = position + header + size
        if header < _CONTAINER.size or stop > end:
            raise elf.Malformed("a fat binary runs past the end of its section")
        yield position + header, stop
        position = data.find(_MAGIC, stop, end)


def _entries(data, position, stop):
    # type: (Any, int, int) -> Iterator[Tuple[str, Optional[Tuple[int, int]]]]
    while position < stop:
        if position + _ENTRY.size > stop:
            raise elf.Malformed("a kernel runs past the end of its fat binary")
        kind, header, size, minor, major, sm, flags = _ENTRY.unpack_from(data, position)
        position += header + size
        if header < _ENTRY.size or position > stop:
            raise elf.Malformed("a kernel runs past the end of its fat binary")
        if kind in (_PTX, _SASS):
            if not 10 <= sm <= _LARGEST_SM:
                raise elf.Malformed("a kernel is for no GPU (sm_%d)" % sm)
            target = "%d%s" % (sm, _SUFFIXES.get(flags & sum(_SUFFIXES), ""))
            yield ("compute_" + target, (major, minor)) if kind == _PTX else ("sm_" + target, None)
