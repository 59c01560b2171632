"""Write tar and zip files, and read untrusted ones without extracting them."""

import gzip
import io
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, NamedTuple, cast

from envbuild.util.errors import quoted
from envbuild.util.file_writing import FileContent

MAX_ENTRIES = 10_000
MAX_NAME_LENGTH = 1000
CHUNK_SIZE = 2**20
# zipfile reads a zip's directory in one piece, and tarfile a long name, at whatever size the
# archive claims. This limit keeps such a read from using up the memory.
_MAX_READ_SIZE = 8 * CHUNK_SIZE
# Headers and padding do not count towards the size of any file, so they need their own limit.
_MAX_OVERHEAD_SIZE = 4 * MAX_ENTRIES * 512
# What tarfile, zipfile and gzip raise for damaged input.
_DAMAGE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    ValueError,
    OverflowError,
    IndexError,
    RuntimeError,
)
_DAMAGED = "it is damaged, or cut short"


class InvalidArchiveError(Exception):
    """Raised for an archive that is damaged or unsafe.

    The message is a clause, such as "it is empty", which the caller puts into a full sentence.
    """


class ArchiveEntry(NamedTuple):
    """A regular file in an archive that is being read.

    ``content`` is a stream, which is valid only until the iterator moves on to the next file.
    """

    name: str
    size: int
    content: IO[bytes]


def content_size(content: FileContent) -> int:
    """Return the size of a file's content in bytes."""
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def open_content(content: FileContent) -> IO[bytes]:
    """Open a file's content for reading."""
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def is_portable_name(name: str) -> bool:
    """Return whether a file name can be stored in an archive.

    It must be printable, within the length limits, and free of backslashes.
    """
    if not name.isprintable() or "\\" in name or len(name) > MAX_NAME_LENGTH:
        return False
    return all(len(part) <= 255 for part in name.encode().split(b"/"))


def write_archive(
    file: IO[bytes], suffix: str, members: Mapping[str, FileContent], executable: Collection[str]
) -> None:
    """Write an archive to ``file``: a zip if ``suffix`` is ``.zip``, or a tar if it is ``.tar``.

    Any other suffix gives a gzipped tar. ``members`` maps each name in the archive to its content,
    and ``executable`` lists the names that get execute permission.
    """
    # An image has gigabytes, and compressing it well would take many minutes.
    total_size = sum(map(content_size, members.values()))
    level = 1 if total_size > 64 * CHUNK_SIZE else 9
    modes = {name: 0o755 if name in executable else 0o644 for name in members}
    if suffix.lower() == ".zip":
        _write_zip(file, members, modes, level)
    elif suffix.lower() == ".tar":
        _write_tar(file, members, modes)
    else:
        with gzip.GzipFile("", "wb", level, file) as compressed:
            _write_tar(cast(IO[bytes], compressed), members, modes)


def _write_tar(
    file: IO[bytes], members: Mapping[str, FileContent], modes: Mapping[str, int]
) -> None:
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            # A header made from the real file would contain the user's name.
            header = tarfile.TarInfo(name)
            header.size = content_size(content)
            header.mode = modes[name]
            header.mtime = int(time.time())
            with open_content(content) as source:
                archive.addfile(header, source)


def _write_zip(
    file: IO[bytes], members: Mapping[str, FileContent], modes: Mapping[str, int], level: int
) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=level) as archive:
        for name, content in members.items():
            is_large = content_size(content) > 2**30
            with (
                open_content(content) as source,
                archive.open(name, "w", force_zip64=is_large) as sink,
            ):
                shutil.copyfileobj(source, sink, CHUNK_SIZE)
            archive.getinfo(name).external_attr = (stat.S_IFREG | modes[name]) << 16


@contextmanager
def read_entries(file: IO[bytes]) -> Iterator[Iterator[ArchiveEntry]]:
    """Open a tar or zip archive, and yield an iterator over its files.

    The format is detected from the content. A damaged archive raises :class:`InvalidArchiveError`,
    even if the damage is found only while the ``with`` block reads an entry.
    """
    file.seek(0)
    # A tar file's magic number ends at this offset.
    start = file.read(262)
    file.seek(0)
    try:
        if start.startswith(b"PK"):
            yield _iter_zip_entries(file)
        elif start.startswith(b"\x1f\x8b"):
            yield _iter_tar_entries(cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")))
        elif start.endswith(b"ustar"):
            yield _iter_tar_entries(file)
        elif start:
            raise InvalidArchiveError("it is neither a tar nor a zip file")
        else:
            raise InvalidArchiveError("it is empty")
    except EOFError as error:
        raise InvalidArchiveError("it is cut short") from error
    except _DAMAGE_ERRORS as error:
        raise InvalidArchiveError(f"{_DAMAGED} ({error})") from error


class _LimitedReader:
    """A file wrapper that stops a malicious archive from using too much memory or time.

    It raises an error if one read is too large, or if all reads together exceed ``bytes_allowed``.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.bytes_allowed = _MAX_OVERHEAD_SIZE
        self.seek = file.seek
        self.tell = file.tell
        self.seekable = file.seekable

    def read(self, size: int = -1) -> bytes:
        """Read up to ``size`` bytes. Raise ``InvalidArchiveError`` if a limit is exceeded."""
        if size < 0 or size > _MAX_READ_SIZE:
            # Read one byte past the limit, to find out whether the data exceeds it.
            size = _MAX_READ_SIZE + 1
        content = self._file.read(size)
        self.bytes_allowed -= len(content)
        if len(content) > _MAX_READ_SIZE or self.bytes_allowed < 0:
            raise InvalidArchiveError(
                f"it has more headers than {MAX_ENTRIES:,} entries could need"
            )
        return content


def _iter_tar_entries(file: IO[bytes]) -> Iterator[ArchiveEntry]:
    reader = _LimitedReader(file)
    with tarfile.open(fileobj=cast(IO[bytes], reader), mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            is_regular = member.isdir() or (member.isfile() and not member.issparse())
            name = _validate_entry(member.name, count, is_regular and member.size >= 0)
            content = archive.extractfile(member) if member.isfile() else None
            if content:
                reader.bytes_allowed += member.size
                yield ArchiveEntry(name, member.size, content)
    # gzip verifies its checksum only at the very end of the file.
    while reader.read(CHUNK_SIZE):
        pass


def _iter_zip_entries(file: IO[bytes]) -> Iterator[ArchiveEntry]:
    reader = _LimitedReader(file)
    with zipfile.ZipFile(cast(IO[bytes], reader)) as archive:
        for count, member in enumerate(archive.infolist(), 1):
            # A zip from Windows has no file type, which reads as 0.
            file_type = stat.S_IFMT(member.external_attr >> 16)
            is_regular = file_type in (0, stat.S_IFREG, stat.S_IFDIR)
            name = _validate_entry(member.filename, count, is_regular)
            # With bzip2 or LZMA, zipfile decompresses a whole chunk at once, however large the
            # result is.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InvalidArchiveError(f"{quoted(name)} uses an unsupported compression method")
            if member.header_offset < 0:
                raise InvalidArchiveError(_DAMAGED)
            if not member.is_dir():
                # Deflate can make random data slightly larger.
                reader.bytes_allowed += member.file_size + member.file_size // 100
                with archive.open(member) as content:
                    yield ArchiveEntry(name, member.file_size, content)


def _validate_entry(name: str, count: int, is_regular: bool) -> str:
    """Return an archive entry's normalised name, or raise an error if the entry is unsafe.

    ``count`` is the number of entries read so far, including this one. ``is_regular`` is false for
    a link or a special file, such as a device.
    """
    if count > MAX_ENTRIES:
        raise InvalidArchiveError(f"it has more entries than the limit, {MAX_ENTRIES:,}")
    if not is_regular:
        raise InvalidArchiveError(
            f"{quoted(name)} is a link or a special file, which is not allowed"
        )
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise InvalidArchiveError(f"the path {quoted(name)} leads out of its folder")
    if not is_portable_name(name):
        raise InvalidArchiveError(f"{quoted(name)} is not a usable name")
    return "/".join(parts)
