"""The targets of the first fat binary in a library that can only be read from its start.

A wheel's members are compressed, so the section table at a library's end is out of reach.
``workloads/probes/fatbin_reader.py`` reads whole libraries inside images, and cites the format.
"""

import struct
from typing import IO

_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")
_KINDS = {1: "compute", 2: "sm"}
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_STEP = 2**16
_LIMIT = 2**22


def first_targets(library: IO[bytes]) -> list[str]:
    """Such as ``sm_80`` and ``compute_90``. Empty if no whole fat binary lies within the limit."""
    data = b""
    while len(data) < _LIMIT and (more := library.read(_STEP)):
        data += more
        start = data.find(_START) + 16
        if 16 <= start <= len(data):
            stop = start + int.from_bytes(data[start - 8 : start], "little")
            if stop <= len(data):
                return _targets(data[start:stop])
    return []


def _targets(entries: bytes) -> list[str]:
    found, position = [], 0
    while position + _ENTRY.size <= len(entries):
        kind, header, size, number, flags = _ENTRY.unpack_from(entries, position)
        if header < _ENTRY.size:
            return []
        if kind in _KINDS:
            suffix = _SUFFIXES.get(flags & sum(_SUFFIXES), "")
            found.append(f"{_KINDS[kind]}_{number}{suffix}")
        position += header + size
    return found if position == len(entries) else []
