"""Find the fat binaries (containers of GPU code) in a library that is read from its start.

This is for a library inside a remote wheel. A file in a wheel is compressed, so reaching the
section table at its end would mean downloading all of it. The fat binaries are found by their
headers instead. They are parsed by the code that reads installed libraries for the audit.
"""

import struct
from typing import IO

from envbuild.workloads.probes.elf import MalformedElfError
from envbuild.workloads.probes.fatbin_reader import Entry, TargetTally, parse_entry

# A fat binary's header has a magic number, a version, its own size, and the size of the entries.
_HEADER_SIZE = 16
_HEADER_START = struct.pack("<IHH", 0xBA55ED50, 1, _HEADER_SIZE)
# This is enough for the header of an entry, which may include options, and the start of its code.
_ENTRY_START_BYTES = 1024
_CHUNK_BYTES = 2**16
_MAX_BYTES_TO_FIRST = 2**22


class FatbinScanner:
    """Counts the GPU architectures in a library's bytes, which are given to it piece by piece."""

    def __init__(self, start: int = 0) -> None:
        self.tally = TargetTally()
        self.headers_read = 0
        self.next_offset = start
        """The offset of the next byte that the scanner needs. Earlier bytes may be left out."""
        self.last_end = 0
        """The offset at which the last fat binary in the tally ends."""
        self._end: int | None = None
        self._entries: list[Entry] = []
        self._unused = b""

    @property
    def is_inside(self) -> bool:
        """Whether the bytes so far end inside a fat binary."""
        return self._end is not None

    def feed(self, chunk: bytes, offset: int) -> None:
        """Scan the next bytes of the library, which start at ``offset`` in it."""
        data = self._unused + chunk
        base = offset - len(self._unused)
        progressed = True
        while progressed:
            if self._end is None:
                progressed = self._find_header(data, base)
            else:
                progressed = self._read_entry(data, base, self._end)
        self._unused = data[self.next_offset - base :]

    def _find_header(self, data: bytes, base: int) -> bool:
        start = data.find(_HEADER_START, self.next_offset - base)
        if start < 0 or start + _HEADER_SIZE > len(data):
            # A header may begin in the last few bytes.
            self.next_offset = max(self.next_offset, base + len(data) - _HEADER_SIZE)
            return False
        size = int.from_bytes(data[start + len(_HEADER_START) : start + _HEADER_SIZE], "little")
        self.headers_read += 1
        self.next_offset = base + start + _HEADER_SIZE
        self._end = self.next_offset + size
        self._entries = []
        return True

    def _read_entry(self, data: bytes, base: int, end: int) -> bool:
        if self.next_offset == end:
            self.tally.add_fat_binary(self._entries)
            self.last_end = end
            self._end = None
            return True
        position = self.next_offset - base
        if min(position + _ENTRY_START_BYTES, end - base) > len(data):
            return False
        try:
            entry = parse_entry(data, position, end - base)
        except MalformedElfError:
            # Other data can look like a header, such as the code that writes fat binaries.
            self._end = None
            return True
        self.headers_read += 1
        self._entries.append(entry)
        self.next_offset += entry.size
        return True


def read_first_fatbin_targets(library: IO[bytes]) -> list[str]:
    """Return the architectures at the start of a library, like ``sm_80`` and ``compute_90``.

    The list is empty if the first 4 MiB hold no complete fat binary.
    """
    scanner = FatbinScanner()
    offset = 0
    while offset < _MAX_BYTES_TO_FIRST:
        chunk = library.read(_CHUNK_BYTES)
        if not chunk:
            break
        scanner.feed(chunk, offset)
        offset += len(chunk)
        if scanner.tally.count:
            return list(scanner.tally.summarize()["kernels"])
    return []
