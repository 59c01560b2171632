"""Write into a folder that the user named, without losing any of the user's files.

A file is replaced only if envbuild wrote it and nobody has edited it since, or with ``force``. The
checksums in the folder's manifest, ``envbuild-files.json``, show which files those are.
"""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from envbuild.util.errors import BadInputError
from envbuild.util.file_writing import FileContent, write_files
from envbuild.util.mutexes import exclusive_mutex
from envbuild.util.output_errors import FORCE_HINT, explain_write_errors
from envbuild.util.output_manifest import (
    MANIFEST_NAME,
    content_sha256,
    read_manifest,
    write_manifest,
)
from envbuild.util.progress import SILENT


@dataclass(frozen=True)
class OutputFolder:
    """A folder to write files in. No symbolic link inside it is followed."""

    path: Path
    force: bool = False
    subfolders: Collection[str] = ()
    """The names of the subfolders that only envbuild writes to.

    In these subfolders, :meth:`write` deletes any file that envbuild wrote earlier and that is not
    part of the new output.
    """

    def check(self, files: Mapping[str, FileContent | None]) -> None:
        """Raise ``BadInputError`` if writing would replace a file that the user created or edited.

        ``files`` maps each relative path to its new content, or to None if that is not known yet.
        """
        with explain_write_errors(self.path), exclusive_mutex("outputs", SILENT):
            self._check_conflicts(files, read_manifest(self.path))

    def write(self, files: Mapping[str, FileContent]) -> None:
        """Write ``files`` (content by relative path), and record them in ``envbuild-files.json``.

        If that would replace one of the user's files, raise ``BadInputError`` and change nothing.
        """
        with explain_write_errors(self.path), exclusive_mutex("outputs", SILENT):
            recorded = read_manifest(self.path)
            self._check_conflicts(files, recorded)
            stale = self._list_stale_files(files, recorded)
            # If the user already has a file with the right content, it is not rewritten or added to
            # the manifest, so it still counts as the user's.
            changed = {
                name: content
                for name, content in files.items()
                if self.force or name in recorded or not os.path.lexists(self.path / name)
            }
            checksums = {name: [content_sha256(content)] for name, content in changed.items()}
            self.path.mkdir(parents=True, exist_ok=True)
            # Record both checksums first, so that after an interruption the next write recognises
            # both the old and the new files.
            old_and_new = {name: recorded.get(name, []) + new for name, new in checksums.items()}
            write_manifest(self.path, recorded | old_and_new)
            for name in stale:
                self._remove_file(name)
                del recorded[name]
            write_files(changed, self.path)
            write_manifest(self.path, recorded | checksums)

    def remove(self, files: Mapping[str, FileContent | None]) -> None:
        """Delete these files. If the user created or edited any, raise as :meth:`check` does."""
        self.check(files)
        with explain_write_errors(self.path):
            for name in files:
                self._remove_file(name)

    def _check_conflicts(
        self, files: Mapping[str, FileContent | None], recorded: dict[str, list[str]]
    ) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise BadInputError(f"{self.path} is a file, and a folder is needed.")
        names = [*files, *self._list_stale_files(files, recorded)]
        for name in [*names, MANIFEST_NAME]:
            path = self.path / name
            # A link to a folder is not refused here, because force may replace the link.
            if path.is_dir() and not self._find_blocked_folder(f"{name}/any"):
                raise BadInputError(f"Cannot write {path}: it is a folder.", "Move it away.")
        if self.force:
            return
        if os.path.lexists(self.path / MANIFEST_NAME) and not recorded:
            raise _foreign_file_error(self.path / MANIFEST_NAME)
        # A user's files in such a subfolder would be taken for part of the output.
        recorded_folders = {PurePosixPath(name).parts[0] for name in recorded}
        written_folders = {PurePosixPath(name).parts[0] for name in files}
        for name in sorted(written_folders.intersection(self.subfolders) - recorded_folders):
            path = self.path / name
            if path.is_dir() and any(path.iterdir()):
                raise _foreign_file_error(path)
        for name in names:
            obstacle = self._find_blocked_folder(name)
            if obstacle:
                raise _foreign_file_error(obstacle)
            self._check_file(self.path / name, files.get(name), recorded.get(name, []))

    def _check_file(self, path: Path, content: FileContent | None, checksums: list[str]) -> None:
        if not os.path.lexists(path):
            return
        if path.is_symlink() or not path.is_file():
            raise _foreign_file_error(path)
        checksum = content_sha256(path)
        if checksum in checksums or (content is not None and checksum == content_sha256(content)):
            return
        if checksums:
            raise BadInputError(f"{path} was edited after envbuild wrote it.", FORCE_HINT)
        raise _foreign_file_error(path)

    def _list_stale_files(self, files: Collection[str], recorded: Collection[str]) -> list[str]:
        """Return the files in ``subfolders`` that are left over from an earlier output.

        ``recorded`` has the paths that envbuild wrote earlier, and ``files`` those of the new
        output.
        """
        unwanted = [name for name in recorded if name not in files]
        return [name for name in unwanted if PurePosixPath(name).parts[0] in self.subfolders]

    def _find_blocked_folder(self, name: str) -> Path | None:
        """Return the first of a file's parent folders that is a symbolic link or a file."""
        for parent in reversed(PurePosixPath(name).parents[:-1]):
            path = self.path / parent
            if path.is_symlink() or (path.exists() and not path.is_dir()):
                return path
        return None

    def _remove_file(self, name: str) -> None:
        if self._find_blocked_folder(name):
            return
        (self.path / name).unlink(missing_ok=True)
        # This stops at the first folder that is not empty.
        with suppress(OSError):
            for parent in PurePosixPath(name).parents[:-1]:
                (self.path / parent).rmdir()


def _foreign_file_error(path: Path) -> BadInputError:
    return BadInputError(f"{path} exists, and envbuild did not write it.", FORCE_HINT)
