"""Describe a format that ``-r`` reads: its file names, its reader and its lock files."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, NamedTuple

from envbuild.matrix.tables import Matrix
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.util.textfile import MAX_TEXT_BYTES

MAX_LOCK_BYTES = 32 * 2**20

FileRole = Literal["requirements", "constraints", "manifest", "lock", "python"]


class DependencyFile(NamedTuple):
    """A file to read, as its format's reader gets it."""

    path: Path
    text: str
    extras: tuple[str, ...]
    """The extras, groups or environments that were selected, as in ``pyproject.toml[train]``."""
    matrix: Matrix


class FileFormat(NamedTuple):
    """One kind of dependency file."""

    patterns: tuple[str, ...]
    """Glob patterns for the file's name, in lower case."""
    read: Callable[[DependencyFile], DeclaredDependencies]
    """The reader. Its caller puts the file's name before the message of a ``BadInputError``."""
    role: FileRole = "manifest"
    manifest: str | None = None
    """For a lock, the name of the manifest that it is made from. Either file brings the other."""
    max_bytes: int = MAX_TEXT_BYTES

    def matches(self, path: Path) -> bool:
        """Return whether a file's name is one of this format's."""
        return any(fnmatchcase(path.name.lower(), pattern) for pattern in self.patterns)
