"""Write files atomically, so that no reader sees a partly written file."""

import os
import shutil
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

FileContent = bytes | Path
"""The content of a file: the bytes themselves, or the path of a file that has them."""


def write_atomic(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Write a file through a temporary one, so that no reader sees it partly written."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".partial-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.chmod(temporary, mode)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def write_files(files: Mapping[str, FileContent], folder: Path) -> None:
    """Write files into a folder, replacing existing ones. The keys of ``files`` are relative paths.

    Every file gets mode 644 and the current user as its owner, because modes and owners affect an
    image's id and the engine's build cache.
    """
    for name, content in files.items():
        for parent in reversed(PurePosixPath(name).parents[:-1]):
            _make_folder(folder / parent)
        destination = folder / name
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination.parent) as temporary:
            partial = Path(temporary, "file")
            if isinstance(content, bytes):
                partial.write_bytes(content)
                _set_mode_and_owner(partial, 0o644)
            else:
                _link_or_copy(content, partial)
            partial.replace(destination)


def _make_folder(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        return
    path.unlink(missing_ok=True)
    path.mkdir()
    _set_mode_and_owner(path, 0o755)


def _link_or_copy(source: Path, destination: Path) -> None:
    """Hard-link a file if it already has mode 644 and belongs to this user. Otherwise copy it."""
    status = source.stat()
    is_own = (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())
    if is_own and stat.S_IMODE(status.st_mode) == 0o644:
        with suppress(OSError):
            os.link(source.resolve(), destination)
            return
    shutil.copyfile(source, destination)
    _set_mode_and_owner(destination, 0o644)


def _set_mode_and_owner(path: Path, mode: int) -> None:
    path.chmod(mode)
    # In a setgid folder, a new file gets the folder's group.
    with suppress(OSError):
        os.chown(path, os.geteuid(), os.getegid())
