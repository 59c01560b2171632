"""Writing the files and folders that a user names, without losing anything of theirs.

A file is replaced only if envbuild wrote it and nobody has edited it since, or with ``force``.
To know that, envbuild records the checksum of what it writes. The checksums of a folder's files
are in a manifest in that folder, so they travel with it. The checksum of a single file is in
envbuild's data folder, so that nothing is left beside the file.
"""

import errno
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

import msgspec

from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError, is_disk_full
from envbuild.util.progress import SILENT

MANIFEST = "envbuild-files.json"

Content = bytes | Path
"""What a file is to hold: the bytes themselves, or a file that has them."""

_HINT = "Choose another place with -o, or add --force to replace it."
_MAX_LINKS = 40


class _Manifest(msgspec.Struct):
    schema: Literal[1]
    files: dict[str, list[str]]
    """The sha256 of each file. While a file is being replaced, the old and the new one."""


@dataclass(frozen=True)
class OutputFile:
    """One file to write. A symbolic link stays, and the file that it leads to is written."""

    path: Path
    force: bool = False
    kind: str = "output"
    """What the file is called in a message, such as "report"."""
    is_unedited: Callable[[Path], bool] | None = None
    """Recognises envbuild's own file, for a format that carries its checksums inside it."""

    @property
    def is_stream(self) -> bool:
        """Whether it is a pipe, a terminal or an open descriptor, where nothing is replaced."""
        if _descriptor_number(self.path) is not None:
            return True
        with suppress(OSError):
            mode = self.path.stat().st_mode
            return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)
        return False

    def check(self) -> None:
        """Raise BadInputError unless the path is free, or holds a file that may be replaced."""
        with _explaining_errors(self.path):
            if self.is_stream:
                raise BadInputError(f"Cannot write {self.path}: it is a device or a pipe.")
            try:
                facts = self.path.stat()
            except FileNotFoundError:
                return
            if not stat.S_ISREG(facts.st_mode):
                raise BadInputError(
                    f"Cannot write {self.path}: "
                    f"it is a folder or a device, not an earlier {self.kind}."
                )
            if not os.access(self.path, os.W_OK):
                raise BadInputError(f"Cannot write {self.path}: it is read-only.")
            if not (self.force or facts.st_size == 0 or self._is_ours()):
                raise BadInputError(
                    f"{self.path} exists, and is not an earlier {self.kind}: "
                    "envbuild did not write it, or it was edited since.",
                    _HINT,
                )

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Give a temporary path to write to. It takes the file's place if the block succeeds."""
        self.check()
        with _explaining_errors(self.path):
            self._target.parent.mkdir(parents=True, exist_ok=True)
            folder = tempfile.TemporaryDirectory(prefix=".partial-", dir=self._target.parent)
        with folder:
            partial = Path(folder.name, "file")
            yield partial
            # Filling the file may have taken minutes.
            self.check()
            with _explaining_errors(self.path):
                self._record(partial)
                _move_into_place(partial, self._target)

    def write_bytes(self, content: bytes) -> None:
        """Write the whole file. Unlike :meth:`replacing`, this also writes to a stream."""
        with _explaining_errors(self.path):
            if self.is_stream:
                # Opening /dev/stdout again would empty a file that the shell appends to.
                number = _descriptor_number(self.path)
                with open(self.path if number is None else os.dup(number), "wb") as stream:
                    stream.write(content)
            elif self._target.exists() and not os.access(self._target.parent, os.W_OK):
                self.check()
                self._record(content)
                self._target.write_bytes(content)
            else:
                with self.replacing() as partial:
                    partial.write_bytes(content)

    @property
    def _target(self) -> Path:
        return Path(os.path.realpath(self.path))

    def _is_ours(self) -> bool:
        target = self._target
        if self.is_unedited:
            return self.is_unedited(target)
        if listed := _read_manifest(target.parent).get(target.name):
            return _sha256(target) in listed
        # The size comes first in a record's name, so a large foreign file is refused unread.
        records = list(home.data_dir("outputs").glob(f"{target.stat().st_size}-*"))
        return bool(records) and _record_path(target) in records

    def _record(self, content: Content) -> None:
        if self.is_unedited:
            return
        folder, name = self._target.parent, self._target.name
        # Without its record the file is still good. Replacing it then takes --force.
        with suppress(OSError, UnavailableError):
            if name not in _read_manifest(folder):
                _record_path(content).touch()
                return
            with home.exclusive("outputs", SILENT):
                _write_manifest(folder, _read_manifest(folder) | {name: [_sha256(content)]})


@dataclass(frozen=True)
class OutputFolder:
    """A folder to write files in. No symbolic link inside it is followed."""

    path: Path
    force: bool = False
    subfolders: Collection[str] = ()
    """Those that a write fills anew: it removes the files that an earlier write left there."""

    def check(self, files: Mapping[str, Content | None]) -> None:
        """Raise BadInputError if writing these files would replace anything of the user's.

        The files are given by relative path. None stands for content that is not known yet.
        """
        with _explaining_errors(self.path), home.exclusive("outputs", SILENT):
            self._check(files, _read_manifest(self.path))

    def write(self, files: Mapping[str, Content]) -> None:
        """Write the files and the manifest. If any is refused, nothing is changed."""
        with _explaining_errors(self.path), home.exclusive("outputs", SILENT):
            recorded = _read_manifest(self.path)
            self._check(files, recorded)
            stale = self._stale(files, recorded)
            # A file of the user's that has the right content already stays theirs.
            changed = {
                name: content
                for name, content in files.items()
                if self.force or name in recorded or not os.path.lexists(self.path / name)
            }
            checksums = {name: [_sha256(content)] for name, content in changed.items()}
            self.path.mkdir(parents=True, exist_ok=True)
            # If the write is interrupted, the next one must know old and new files alike.
            both = {name: recorded.get(name, []) + new for name, new in checksums.items()}
            _write_manifest(self.path, recorded | both)
            for name in stale:
                self._remove(name)
                del recorded[name]
            write_files(changed, self.path)
            _write_manifest(self.path, recorded | checksums)

    def remove(self, files: Mapping[str, Content | None]) -> None:
        """Remove files, if :meth:`check` would let them be replaced."""
        self.check(files)
        with _explaining_errors(self.path):
            for name in files:
                self._remove(name)

    def _check(self, files: Mapping[str, Content | None], recorded: dict[str, list[str]]) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise BadInputError(f"{self.path} is a file, and a folder is needed.")
        names = [*files, *self._stale(files, recorded)]
        for name in [*names, MANIFEST]:
            path = self.path / name
            if path.is_dir() and not self._find_blocked_folder(f"{name}/any"):
                raise BadInputError(f"Cannot write {path}: it is a folder.", "Move it away.")
        if self.force:
            return
        if os.path.lexists(self.path / MANIFEST) and not recorded:
            raise _not_ours(self.path / MANIFEST)
        # A user's files in such a subfolder would be taken for part of the output.
        ours = {PurePosixPath(name).parts[0] for name in recorded}
        written = {PurePosixPath(name).parts[0] for name in files}
        for name in sorted(written.intersection(self.subfolders) - ours):
            path = self.path / name
            if path.is_dir() and any(path.iterdir()):
                raise _not_ours(path)
        for name in names:
            if obstacle := self._find_blocked_folder(name):
                raise _not_ours(obstacle)
            self._check_file(self.path / name, files.get(name), recorded.get(name, []))

    def _check_file(self, path: Path, content: Content | None, checksums: list[str]) -> None:
        if not os.path.lexists(path):
            return
        if path.is_symlink() or not path.is_file():
            raise _not_ours(path)
        found = _sha256(path)
        if found in checksums or (content is not None and found == _sha256(content)):
            return
        if checksums:
            raise BadInputError(f"{path} was edited after envbuild wrote it.", _HINT)
        raise _not_ours(path)

    def _stale(self, files: Collection[str], recorded: Collection[str]) -> list[str]:
        """The recorded files of the subfolders that are no longer wanted."""
        unwanted = [name for name in recorded if name not in files]
        return [name for name in unwanted if PurePosixPath(name).parts[0] in self.subfolders]

    def _find_blocked_folder(self, name: str) -> Path | None:
        """The first of a file's folders that is a symbolic link or a file instead."""
        for parent in reversed(PurePosixPath(name).parents[:-1]):
            path = self.path / parent
            if path.is_symlink() or (path.exists() and not path.is_dir()):
                return path
        return None

    def _remove(self, name: str) -> None:
        if self._find_blocked_folder(name):
            return
        (self.path / name).unlink(missing_ok=True)
        # This stops at the first folder that is not empty.
        with suppress(OSError):
            for parent in PurePosixPath(name).parents[:-1]:
                (self.path / parent).rmdir()


def write_files(files: Mapping[str, Content], folder: Path) -> None:
    """Write files, by relative path, into a folder where nothing has to be protected.

    Modes and owners are always the same, since they count in an image's id and an engine's cache.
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
    facts = source.stat()
    is_own = (facts.st_uid, facts.st_gid) == (os.geteuid(), os.getegid())
    if is_own and stat.S_IMODE(facts.st_mode) == 0o644:
        with suppress(OSError):
            os.link(source.resolve(), destination)
            return
    shutil.copyfile(source, destination)
    _set_mode_and_owner(destination, 0o644)


def _set_mode_and_owner(path: Path, mode: int) -> None:
    path.chmod(mode)
    # A shared folder passes its own group on.
    with suppress(OSError):
        os.chown(path, os.geteuid(), os.getegid())


def _move_into_place(partial: Path, target: Path) -> None:
    """Replace the target, which keeps its mode. A new file gets the mode that the umask allows."""
    probe = partial.with_name("mode")
    probe.touch(0o777 if os.access(partial, os.X_OK) else 0o666)
    partial.chmod((target if target.exists() else probe).stat().st_mode)
    try:
        partial.replace(target)
    except OSError as error:
        # A file can be writable and yet not replaceable: a mounted one, or another user's in /tmp.
        if error.errno not in (errno.EBUSY, errno.EPERM):
            raise
        shutil.copyfile(partial, target)


def _descriptor_number(path: Path) -> int | None:
    """The descriptor of this process that a path such as /dev/stdout or /dev/fd/3 names."""
    descriptors = os.path.realpath("/dev/fd")
    for _ in range(_MAX_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == descriptors:
            return int(path.name)
        if not os.path.islink(path):
            break
        path = path.parent / path.readlink()
    return None


def _read_manifest(folder: Path) -> dict[str, list[str]]:
    """The recorded checksums. The folder may be a stranger's, so no path may lead out of it."""
    path = folder / MANIFEST
    if path.is_symlink() or not path.is_file():
        return {}
    try:
        files = msgspec.json.decode(path.read_bytes(), type=_Manifest).files
    except (msgspec.MsgspecError, UnicodeError):
        return {}
    return {name: checksums for name, checksums in files.items() if _stays_inside(name)}


def _stays_inside(name: str) -> bool:
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def _write_manifest(folder: Path, files: dict[str, list[str]]) -> None:
    document = msgspec.json.encode(_Manifest(1, dict(sorted(files.items()))))
    home.write_atomic(folder / MANIFEST, msgspec.json.format(document) + b"\n")


def _record_path(content: Content) -> Path:
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    return home.data_dir("outputs") / f"{size}-{_sha256(content)}"


def _sha256(content: Content) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _not_ours(path: Path) -> BadInputError:
    return BadInputError(f"{path} exists, and envbuild did not write it.", _HINT)


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    """Report a path that cannot be written as bad input. A full disk is not that."""
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise
        reason = "Not a directory" if error.errno == errno.EEXIST else error.strerror
        raise BadInputError(
            f"Cannot write {path}: {reason}.", "Choose another place with -o."
        ) from error
