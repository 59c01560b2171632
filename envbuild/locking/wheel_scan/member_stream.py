"""Read a file in a remote wheel from its start, downloading little more than is used."""

import struct
import zipfile
import zlib
from typing import IO

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LOCAL_MAGIC = b"PK\x03\x04"
_FIRST_REQUEST_BYTES = 2**16
_MAX_REQUEST_BYTES = 2**23
_CHUNK_BYTES = 2**20
# Real libraries are at most about ten times their compressed size. A zip bomb is 1,000 times.
_MAX_INFLATION = 40
_FREE_INFLATED_BYTES = 2**26


class ReadBudget:
    """Counts what has been read of one wheel, so that no wheel causes unbounded work."""

    def __init__(self, download_limit: int) -> None:
        self.download_limit = download_limit
        self.downloaded = 0
        self.inflated = 0

    @property
    def is_spent(self) -> bool:
        """Whether reading must stop."""
        inflation_limit = _FREE_INFLATED_BYTES + _MAX_INFLATION * self.downloaded
        return self.downloaded >= self.download_limit or self.inflated >= inflation_limit


class MemberStream:
    """The content of a file in a zip archive.

    ``zipfile`` reads in small pieces of a fixed size, which would take thousands of requests. This
    class asks for more each time, and can jump ahead in a file that is not compressed.
    """

    def __init__(self, wheel: IO[bytes], member: zipfile.ZipInfo, budget: ReadBudget) -> None:
        self.offset = 0
        """The offset in the file of the next byte that ``read`` returns."""
        self.downloaded = 0
        self._wheel = wheel
        self._budget = budget
        self._size = member.file_size
        self._inflater = None
        if member.compress_type == zipfile.ZIP_DEFLATED:
            self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        elif member.compress_type != zipfile.ZIP_STORED:
            raise zipfile.BadZipFile(f"{member.filename} is not compressed with deflate")

        wheel.seek(max(member.header_offset, 0))
        header = wheel.read(_LOCAL_HEADER.size)
        if len(header) < _LOCAL_HEADER.size or not header.startswith(_LOCAL_MAGIC):
            raise zipfile.BadZipFile(f"{member.filename} is not where the archive lists it")
        _, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        self._position = member.header_offset + len(header) + name_length + extra_length
        self._end = self._position + member.compress_size
        # The wheel's buffer already has the bytes that follow the header.
        self._request_bytes = _FIRST_REQUEST_BYTES // 2

    @property
    def is_at_end(self) -> bool:
        """Whether the whole file has been read."""
        return self.offset >= self._size

    @property
    def can_skip(self) -> bool:
        """Whether ``skip_to`` has any effect."""
        return self._inflater is None

    def read(self) -> bytes:
        """Return the next bytes of the file. There may be none, even before its end."""
        if self._inflater is None:
            chunk = self._download()
        elif self._inflater.eof:
            raise zipfile.BadZipFile("a file in it is shorter than listed")
        else:
            compressed = self._inflater.unconsumed_tail
            if not compressed and self._position < self._end:
                compressed = self._download()
            chunk = self._inflater.decompress(compressed, _CHUNK_BYTES)
            if not (chunk or compressed):
                raise zipfile.BadZipFile("a file in it is cut short")
        self.offset += len(chunk)
        self._budget.inflated += len(chunk)
        return chunk

    def skip_to(self, offset: int) -> None:
        """Continue at a later offset, if that is possible without reading what lies between."""
        distance = min(offset, self._size) - self.offset
        if self.can_skip and distance > 0:
            self.offset += distance
            self._position += distance
            self._request_bytes = _FIRST_REQUEST_BYTES // 2

    def read_at(self, offset: int, size: int) -> bytes:
        """Return up to ``size`` bytes from anywhere in a file for which ``can_skip`` is true."""
        if offset >= self._size:
            return b""
        self._wheel.seek(self._position - self.offset + offset)
        return self._wheel.read(min(size, self._size - offset, _CHUNK_BYTES))

    def _download(self) -> bytes:
        self._wheel.seek(self._position)
        content = self._wheel.read(max(min(self._request_bytes, self._end - self._position), 0))
        if not content:
            raise zipfile.BadZipFile("a file in it is cut short")
        self._position += len(content)
        self.downloaded += len(content)
        self._budget.downloaded += len(content)
        self._request_bytes = min(self._request_bytes * 3 // 2, _MAX_REQUEST_BYTES)
        return content
