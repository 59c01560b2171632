"""Access the files around a ``pyproject.toml``: on this machine, in git or in an archive."""

import glob
import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Protocol
from urllib.parse import quote

from envbuild.util.errors import BadInputError
from envbuild.util.textfile import read_text

# A made-up folder, so that the files of a commit or an archive have absolute paths too.
_REMOTE_ROOT = PurePosixPath("/source")


class SourceTree(Protocol):
    """The files in and around one project's folder."""

    @property
    def folder(self) -> PurePosixPath:
        """The absolute path of the project's own folder."""

    def read_file(self, path: PurePosixPath) -> str | None:
        """Return a file's text, or None if there is no such file."""

    def find_projects(self, root: PurePosixPath, pattern: str) -> list[PurePosixPath]:
        """Return the folders below ``root`` that match a glob and contain a ``pyproject.toml``."""

    def url_of(self, path: PurePosixPath, *, editable: bool) -> str:
        """Return the URL by which a requirement names this folder or file."""


class LocalTree:
    """A :class:`SourceTree` on this machine's disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = PurePosixPath(os.path.abspath(folder))

    def read_file(self, path: PurePosixPath) -> str | None:
        return read_text(Path(path)) if os.path.isfile(path) else None

    def find_projects(self, root: PurePosixPath, pattern: str) -> list[PurePosixPath]:
        files = glob.glob(f"{pattern}/pyproject.toml", root_dir=root, recursive=True)
        return sorted(normalize_path(root / file).parent for file in files)

    def url_of(self, path: PurePosixPath, *, editable: bool) -> str:
        url = Path(path).as_uri()
        # A wheel or an archive cannot be editable.
        if editable and not os.path.isfile(path):
            return f"{url}#editable=1"
        return url


class RemoteTree:
    """A :class:`SourceTree` in a git commit or an archive. It never reads a local file."""

    def __init__(self, url: str, texts: Mapping[str, str], subdirectory: str | None) -> None:
        self.folder = _REMOTE_ROOT / (subdirectory or "")
        self._url = url
        self._texts = {_REMOTE_ROOT / name: text for name, text in texts.items()}

    def read_file(self, path: PurePosixPath) -> str | None:
        return self._texts.get(normalize_path(path))

    def find_projects(self, root: PurePosixPath, pattern: str) -> list[PurePosixPath]:
        full_pattern = str(normalize_path(root / pattern / "pyproject.toml"))
        return sorted(path.parent for path in self._texts if path.match(full_pattern))

    def url_of(self, path: PurePosixPath, *, editable: bool) -> str:
        if not any(path / name in self._texts for name in ("pyproject.toml", "setup.py")):
            shown = posixpath.relpath(path, self.folder)
            raise BadInputError(
                f"It requires {shown}, which is not a project folder within the same source.",
                "Give that package yourself: --override 'NAME @ ./FOLDER'",
            )
        if path == _REMOTE_ROOT:
            return self._url
        return f"{self._url}#subdirectory={quote(str(path.relative_to(_REMOTE_ROOT)))}"


class LazySourceFiles(Mapping[str, str]):
    """A project's files by relative path. Each is read only when it is looked up."""

    def __init__(self, tree: SourceTree) -> None:
        self._tree = tree

    def __getitem__(self, path: str) -> str:
        text = None
        if not (os.path.isabs(path) or path.startswith("..")):
            with suppress(BadInputError):
                text = self._tree.read_file(self._tree.folder / path)
        if text is None:
            raise KeyError(path)
        return text

    def __iter__(self) -> Iterator[str]:
        return (path for path in ("pyproject.toml", "setup.py", "setup.cfg") if path in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def normalize_path(path: PurePosixPath) -> PurePosixPath:
    """Return the path without ``..`` parts."""
    return PurePosixPath(posixpath.normpath(path))
