"""List the formats that ``-r`` reads, and find the lock of a manifest or the manifest of a lock."""

import os
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from envbuild.projects.conda.formats import CONDA_FORMATS
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import parse_toml, prefix_errors
from envbuild.projects.file_format import MAX_LOCK_BYTES, DependencyFile, FileFormat
from envbuild.projects.pyproject.source_tree import LocalTree
from envbuild.projects.pyproject.table_values import get_table
from envbuild.projects.pyproject.uv_workspace import find_workspace
from envbuild.projects.python_version_file import PYTHON_VERSION_FILE, read_python_version_file
from envbuild.util.textfile import read_text

_Reader = Callable[[DependencyFile], DeclaredDependencies]
_PYPROJECT = "pyproject.toml"


def _import_later(module: str, function: str) -> _Reader:
    """Return a reader that is imported when it is called, so that commands start quickly."""

    def read(file: DependencyFile) -> DeclaredDependencies:
        reader: _Reader = getattr(import_module(f"envbuild.projects.{module}"), function)
        return reader(file)

    return read


def _lock_format(pattern: str, module: str, manifest: str | None) -> FileFormat:
    reader = _import_later(f"locks.{module}", f"read_{module}")
    return FileFormat((pattern,), reader, "lock", manifest, MAX_LOCK_BYTES)


# The first format that matches a file's name is used. Any other file is a requirements file.
FILE_FORMATS = (
    _lock_format("uv.lock", "uv_lock", _PYPROJECT),
    _lock_format("poetry.lock", "poetry_lock", _PYPROJECT),
    _lock_format("pdm.lock", "pdm_lock", _PYPROJECT),
    _lock_format("pylock.toml", "pylock", _PYPROJECT),
    _lock_format("pylock.*.toml", "pylock", None),
    _lock_format("pipfile.lock", "pipfile_lock", "Pipfile"),
    *CONDA_FORMATS,
    FileFormat(("pipfile",), _import_later("pipfile", "read_pipfile")),
    FileFormat(("setup.py", "setup.cfg"), _import_later("setup_files", "read_setup_files")),
    FileFormat(("*.toml",), _import_later("setup_files", "read_pyproject_or_setup_files")),
    FileFormat((PYTHON_VERSION_FILE,), read_python_version_file, "python"),
)


class ProjectFiles(NamedTuple):
    """A manifest and its lock. One of the two may be missing."""

    manifest: Path | None
    lock: Path | None
    other_locks: Sequence[Path] = ()
    """Further locks of the manifest, which are not read."""


def find_format(path: Path) -> FileFormat | None:
    """Return the format that a file's name stands for, or None for a requirements file."""
    return next((each for each in FILE_FORMATS if each.matches(path)), None)


def find_project_files(path: Path, given: Sequence[Path]) -> ProjectFiles:
    """Return the manifest and the lock that go with ``path``, which is one of the two.

    ``given`` are all the files that the user named. Those are preferred to the others in a folder.
    """
    given_paths = {os.path.realpath(each) for each in given}
    formats = [each for each in FILE_FORMATS if each.matches(path)]
    if formats[0].role == "lock":
        for name in filter(None, (each.manifest for each in formats)):
            manifest = path.parent / name
            # The standard lock stands by itself, and is often not made from the file beside it.
            is_wanted = (
                path.name.lower() != "pylock.toml" or os.path.realpath(manifest) in given_paths
            )
            if manifest.is_file() and is_wanted:
                return ProjectFiles(manifest, path)
        return ProjectFiles(None, path)

    locks = _list_locks(path)
    locks.sort(key=lambda lock: os.path.realpath(lock) not in given_paths)
    return ProjectFiles(path, locks[0] if locks else None, locks[1:])


def find_python_version_file(files: ProjectFiles) -> Path | None:
    """Return the ``.python-version`` beside a manifest, or else beside its lock."""
    candidates = [each.parent / PYTHON_VERSION_FILE for each in files[:2] if isinstance(each, Path)]
    return next((each for each in candidates if each.is_file()), None)


def _list_locks(manifest: Path) -> list[Path]:
    """Return a manifest's locks. Those of the tools that the manifest configures come first."""
    name = manifest.name.lower().replace(".yaml", ".yml")
    formats = [each for each in FILE_FORMATS if (each.manifest or "").lower() == name]
    if not (formats and manifest.is_file()):
        return []
    files = sorted(manifest.parent.glob("*[Ll][Oo][Cc][Kk]*"))
    locks = [file for each in formats for file in files if each.matches(file)]
    if name != _PYPROJECT:
        return locks

    text = read_text(manifest)
    with prefix_errors(manifest):
        document = parse_toml(text)
        tools = get_table(document, "tool")
        tree = LocalTree(manifest.parent)
        root = find_workspace(document, tree).root
    # Without a table of pixi's, a pixi.lock belongs to a pixi.toml. With one, pixi's view is read.
    locks = [lock for lock in locks if lock.stem.lower() != "pixi" or "pixi" in tools]
    locks.sort(key=lambda lock: (lock.stem.lower() != "pixi", lock.stem.lower() not in tools))
    root_lock = Path(os.path.relpath(root / "uv.lock"))
    if root != tree.folder and root_lock.is_file():
        return [root_lock, *locks]
    return locks
