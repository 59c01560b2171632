"""Find which GPU architectures a shared library was compiled for, by reading only its start.

This is for a library inside a remote wheel. A file in a wheel is compressed, so reaching the
section table at its end would mean downloading all of it. This module reads only the first fat
binary (a container of GPU code) that it finds.

``workloads/probes/fatbin_reader.py`` reads whole libraries inside images, and has the references
for the format.
"""

import struct
from typing import IO

# A fat binary's header has a magic number, a version, its own size, and the size of the entries.
_HEADER_SIZE = 16
_HEADER_START = struct.pack("<IHH", 0xBA55ED50, 1, _HEADER_SIZE)
_ENTRY_HEADER = struct.Struct("<H2xIQ12xI8xQ")
_PREFIX_BY_KIND = {1: "compute", 2: "sm"}
_SUFFIX_BY_FLAG = {0x100000: "a", 0x200000: "f"}
_SUFFIX_MASK = sum(_SUFFIX_BY_FLAG)
_CHUNK_BYTES = 2**16
_MAX_BYTES = 2**22


def read_first_fatbin_targets(library: IO[bytes]) -> list[str]:
    """Return the architectures in a library's first fat binary, like ``sm_80`` and ``compute_90``.

    The list is empty if the first 4 MiB hold no complete fat binary.
    """
    data = b""
    while len(data) < _MAX_BYTES:
        chunk = library.read(_CHUNK_BYTES)
        if not chunk:
            break
        data += chunk
        header = data.find(_HEADER_START)
        start = header + _HEADER_SIZE
        if header < 0 or start > len(data):
            continue
        end = start + int.from_bytes(data[header + len(_HEADER_START) : start], "little")
        if end <= len(data):
            return _parse_entries(data[start:end])
    return []


def _parse_entries(entries: bytes) -> list[str]:
    """Return the architecture of each entry in a fat binary, or an empty list if it is damaged."""
    targets = []
    offset = 0
    while offset + _ENTRY_HEADER.size <= len(entries):
        kind, header_size, code_size, number, flags = _ENTRY_HEADER.unpack_from(entries, offset)
        if header_size < _ENTRY_HEADER.size:
            return []
        if kind in _PREFIX_BY_KIND:
            suffix = _SUFFIX_BY_FLAG.get(flags & _SUFFIX_MASK, "")
            targets.append(f"{_PREFIX_BY_KIND[kind]}_{number}{suffix}")
        offset += header_size + code_size
    return targets if offset == len(entries) else []
