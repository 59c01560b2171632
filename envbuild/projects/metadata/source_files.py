"""Load the files that describe a source package, from an archive, a folder or a git commit."""

import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from envbuild.indexes.source_archive import ArchiveMember
from envbuild.util.errors import BadInputError
from envbuild.util.progress import human_size

SourceFiles = Mapping[str, str]
"""The text of each file of a source package, by relative path.

Every file is listed, but the text is empty unless the file may contain metadata.
"""

_MAY_CONTAIN_METADATA = re.compile(r"(\.(py|txt|in|toml|cfg)|PKG-INFO|VERSION)$")
_NEEDS_COMPILER = re.compile(r"\.(c|cc|cpp|cxx|cu|f|f90|pyx|rs)$", re.IGNORECASE)
_MAX_BYTES_PER_FILE = 2**20
_MAX_BYTES_LOADED = 200e6
_MAX_BYTES_UNPACKED = 4e9
_MAX_FILES = 200_000


class _ArchiveEntry(NamedTuple):
    path: str
    size: int
    open: Callable[[], Any]


def read_archive_files(archive_path: Path, subdirectory: str | None = None) -> SourceFiles:
    """Load a zip or tar archive, without the single top folder that an sdist usually has.

    Raise ``BadInputError`` if it cannot be read. The message is worded to follow "cannot be
    built:", as in "it is not a zip or tar archive, or is damaged".
    """
    try:
        files = (
            _read_zip(archive_path) if zipfile.is_zipfile(archive_path) else _read_tar(archive_path)
        )
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise BadInputError("it is not a zip or tar archive, or is damaged") from error
    except (EOFError, OSError, RuntimeError) as error:
        raise BadInputError(f"it cannot be read ({error})") from error
    top_names = {path.partition("/")[0] for path in files}
    if len(top_names) == 1 and top_names.isdisjoint(files):
        files = _files_in_folder(files, top_names.pop())
    return _files_in_folder(files, subdirectory)


def read_member_files(
    members: Mapping[str, ArchiveMember], subdirectory: str | None = None
) -> SourceFiles:
    """Load the text of a source package's files, for a folder or a git commit.

    ``members`` has the files by relative path. If the package is in ``subdirectory``, load only the
    files in it, with paths relative to it.
    """
    prefix = f"{subdirectory}/" if subdirectory else ""
    files = {path: "" for path in members if path.startswith(prefix)}
    loaded = 0
    # Build scripts are near the top, and must be loaded before data files use up the limit.
    for path in sorted(files, key=lambda path: (path.count("/"), path.endswith(".txt"))):
        member = members[path]
        if _MAY_CONTAIN_METADATA.search(path) and not member.link and loaded < _MAX_BYTES_LOADED:
            files[path] = _decode_text(member.read(_MAX_BYTES_PER_FILE))
            loaded += len(files[path])
    return _files_in_folder(files, subdirectory)


def has_compiled_code(files: SourceFiles) -> bool:
    """Return whether a source package contains C, C++, CUDA, Fortran, Cython or Rust code."""
    return any(_NEEDS_COMPILER.search(path) for path in files)


def _read_zip(archive_path: Path) -> dict[str, str]:
    with zipfile.ZipFile(archive_path) as archive:
        return _read_entries(
            _ArchiveEntry(info.filename, info.file_size, partial(archive.open, info))
            for info in archive.infolist()
            if not info.is_dir()
        )


def _read_tar(archive_path: Path) -> dict[str, str]:
    with tarfile.open(archive_path) as archive:
        return _read_entries(
            _ArchiveEntry(info.name, info.size, partial(archive.extractfile, info))
            for info in archive
            if info.isfile()
        )


def _read_entries(entries: Iterable[_ArchiveEntry]) -> dict[str, str]:
    files: dict[str, str] = {}
    unpacked = 0
    loaded = 0
    for entry in entries:
        unpacked += entry.size
        if unpacked > _MAX_BYTES_UNPACKED or len(files) > _MAX_FILES:
            limits = f"{human_size(_MAX_BYTES_UNPACKED)} or {_MAX_FILES:,} files"
            raise BadInputError(f"it unpacks to more than the limit of {limits}")
        content = b""
        if _MAY_CONTAIN_METADATA.search(entry.path) and loaded < _MAX_BYTES_LOADED:
            content = entry.open().read(_MAX_BYTES_PER_FILE)
        loaded += len(content)
        files[entry.path.removeprefix("./")] = _decode_text(content)
    return files


def _files_in_folder(files: SourceFiles, folder: str | None) -> dict[str, str]:
    prefix = f"{folder}/" if folder else ""
    return {
        path.removeprefix(prefix): text for path, text in files.items() if path.startswith(prefix)
    }


def _decode_text(content: bytes) -> str:
    # On Windows, `pip freeze > requirements.txt` writes UTF-16 with a byte order mark.
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return content.decode(encoding, "replace").replace("\r\n", "\n")
