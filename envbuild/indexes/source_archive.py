"""Write a package's source files into a reproducible tar archive."""

import io
import os
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple

from envbuild.indexes.local_folders import sha256_of
from envbuild.util.errors import BadInputError
from envbuild.util.paths import cache_dir
from envbuild.util.progress import human_size

MAX_SOURCE_SIZE = 500_000_000


class ArchiveMember(NamedTuple):
    """A file or a symbolic link in a source archive."""

    data: Path | bytes
    """The content as bytes, or the path of a file with the content.

    For a symbolic link, the content is the path that the link points to.
    """
    executable: bool = False
    link: bool = False

    def open(self) -> IO[bytes]:
        """Open the content for reading."""
        if isinstance(self.data, bytes):
            return io.BytesIO(self.data)
        try:
            return self.data.open("rb")
        except OSError as error:
            raise BadInputError(f"Cannot read {self.data}: {error.strerror}.") from error

    def read(self, limit: int) -> bytes:
        """Return the first ``limit`` bytes of the content."""
        with self.open() as stream:
            return stream.read(limit)

    @property
    def link_target(self) -> str:
        """The path that a symbolic link points to."""
        return os.fsdecode(self.read(4096))


def check_source_size(size: int, subject: str, hint: str) -> None:
    """Raise ``BadInputError`` if a source package's ``size`` in bytes is over the limit.

    ``subject`` is what the error message calls the package.
    """
    if size > MAX_SOURCE_SIZE:
        raise BadInputError(
            f"{subject} holds more than the limit of {human_size(MAX_SOURCE_SIZE)}.", hint
        )


def write_source_archive(members: Mapping[str, ArchiveMember], path: Path) -> None:
    """Write a tar file whose bytes depend only on the members' names, modes and contents.

    It is not compressed, because different versions of zlib give different bytes.
    """
    with tarfile.open(path, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, member in sorted(members.items()):
            info = tarfile.TarInfo(f"source/{name}")
            info.mode = 0o755 if member.executable else 0o644
            if member.link:
                info.type = tarfile.SYMTYPE
                info.linkname = member.link_target
                archive.addfile(info)
                continue
            with member.open() as stream:
                info.size = stream.seek(0, os.SEEK_END)
                stream.seek(0)
                archive.addfile(info, stream)


def move_to_cache(path: Path, file_name: str) -> Path:
    """Move a file from a scratch folder into the download cache, and return its new path."""
    # The file may be a copy of a private local folder, so other users must not read it.
    path.chmod(0o600)
    return path.replace(cache_dir("files", sha256_of(path)) / file_name)
