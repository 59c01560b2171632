"""Tar and zip files: writing one, and reading a stranger's without unpacking it."""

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
from pathlib import Path
from typing import IO, NamedTuple, cast

from envbuild.util.errors import quoted

MAX_ENTRIES = 10_000
CHUNK = 2**20
MAX_NAME = 1000
# A zip's directory and a tar's long names are read in one piece, of whatever size they claim.
_MAX_READ = 8 * CHUNK
# Padding and headers are not counted as contents, and must not be endless either.
_MAX_BETWEEN = 4 * MAX_ENTRIES * 512
# What the readers raise when they meet nonsense.
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error),
    *(ValueError, OverflowError, IndexError, RuntimeError),
)
_UNREADABLE = "it is damaged, or cut short"


class UnsoundError(Exception):
    """An archive cannot be used. The message continues "... because"."""


class Entry(NamedTuple):
    """A plain file, which can be read until the next entry is taken."""

    name: str
    size: int
    content: IO[bytes]


def write(
    file: IO[bytes], suffix: str, members: Mapping[str, bytes | Path], executable: Collection[str]
) -> None:
    """A zip for ``.zip``, a plain tar for ``.tar``, and a compressed tar for any other suffix."""
    # An image is gigabytes, and compressing it well would take many minutes.
    level = 1 if sum(map(size_of, members.values())) > 64 * CHUNK else 9
    modes = {name: 0o755 if name in executable else 0o644 for name in members}
    if suffix.lower() == ".zip":
        _write_zip(file, members, modes, level)
    elif suffix.lower() == ".tar":
        _write_tar(file, members, modes)
    else:
        with gzip.GzipFile("", "wb", level, file) as compressed:
            _write_tar(cast(IO[bytes], compressed), members, modes)


def size_of(content: bytes | Path) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def opened(content: bytes | Path) -> IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def _write_tar(
    file: IO[bytes], members: Mapping[str, bytes | Path], modes: Mapping[str, int]
) -> None:
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            # Made from nothing, since a file's own header would name its owner.
            header = tarfile.TarInfo(name)
            header.size, header.mode, header.mtime = size_of(content), modes[name], int(time.time())
            with opened(content) as source:
                archive.addfile(header, source)


def _write_zip(
    file: IO[bytes], members: Mapping[str, bytes | Path], modes: Mapping[str, int], level: int
) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=level) as archive:
        for name, content in members.items():
            large = size_of(content) > 2**30
            with opened(content) as source, archive.open(name, "w", force_zip64=large) as sink:
                shutil.copyfileobj(source, sink, CHUNK)
            archive.getinfo(name).external_attr = (stat.S_IFREG | modes[name]) << 16


@contextmanager
def reading(file: IO[bytes]) -> Iterator[Iterator[Entry]]:
    """The files of an archive, in turn. Raises :class:`UnsoundError`, also while one is read."""
    file.seek(0)
    start = file.read(262)
    file.seek(0)
    try:
        if start.startswith(b"PK"):
            yield _zipped(file)
        elif start.startswith(b"\x1f\x8b"):
            yield _tarred(_Metered(cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb"))))
        elif start.endswith(b"ustar"):
            yield _tarred(_Metered(file))
        else:
            raise UnsoundError("it is neither a tar nor a zip file" if start else "it is empty")
    except EOFError as error:
        raise UnsoundError("it is cut short") from error
    except _DAMAGE as error:
        raise UnsoundError(f"{_UNREADABLE} ({error})") from error


class _Metered:
    """A file that refuses to be read in huge pieces, or beyond what has been allowed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.allowed = _MAX_BETWEEN
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1) -> bytes:
        content = self._file.read(min(size, _MAX_READ + 1) if size >= 0 else _MAX_READ + 1)
        self.allowed -= len(content)
        if len(content) > _MAX_READ or self.allowed < 0:
            raise UnsoundError(f"it has more headers than {MAX_ENTRIES:,} entries could need")
        return content


def _tarred(file: _Metered) -> Iterator[Entry]:
    with tarfile.open(fileobj=cast(IO[bytes], file), mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            is_plain = member.isdir() or (member.isfile() and not member.issparse())
            name = _checked(member.name, count, is_plain and member.size >= 0)
            if member.isfile() and (content := archive.extractfile(member)):
                file.allowed += member.size
                yield Entry(name, member.size, content)
    # Only at its very end does gzip show whether it is whole.
    while file.read(CHUNK):
        pass


def _zipped(file: IO[bytes]) -> Iterator[Entry]:
    metered = _Metered(file)
    with zipfile.ZipFile(cast(IO[bytes], metered)) as archive:
        for count, member in enumerate(archive.infolist(), 1):
            kind = stat.S_IFMT(member.external_attr >> 16)
            name = _checked(member.filename, count, kind in (0, stat.S_IFREG, stat.S_IFDIR))
            # The other methods unpack a piece whole, however large it turns out.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UnsoundError(f"{quoted(name)} is compressed in an unusual way")
            if member.header_offset < 0:
                raise UnsoundError(_UNREADABLE)
            if not member.is_dir():
                metered.allowed += member.file_size + member.file_size // 100
                with archive.open(member) as content:
                    yield Entry(name, member.file_size, content)


def _checked(name: str, count: int, is_plain: bool) -> str:
    if count > MAX_ENTRIES:
        raise UnsoundError(f"it has more entries than the limit, {MAX_ENTRIES:,}")
    if not is_plain:
        raise UnsoundError(f"{quoted(name)} is a link or a special file, and none is allowed")
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise UnsoundError(f"the path {quoted(name)} leads out of its folder")
    if not is_portable(name):
        raise UnsoundError(f"{quoted(name)} is not a usable name")
    return "/".join(parts)


def is_portable(name: str) -> bool:
    if not name.isprintable() or "\\" in name or len(name) > MAX_NAME:
        return False
    return all(len(part) <= 255 for part in name.encode().split(b"/"))
