"""Read ``-r setup.py`` and ``-r setup.cfg``, without running the script."""

import configparser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from envbuild.matrix.tables import Matrix
from envbuild.projects.conda.pixi_manifest import read_pixi_pyproject
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import parse_toml
from envbuild.projects.file_format import DependencyFile
from envbuild.projects.markers import applicable_pythons, try_parse_requirement
from envbuild.projects.metadata.setup_py import ComputedValue, SetupScript
from envbuild.projects.metadata.source_files import SourceFiles
from envbuild.projects.metadata.source_metadata import read_source_metadata
from envbuild.projects.pyproject.reader import NoDependenciesError, read_pyproject_document
from envbuild.projects.pyproject.source_tree import LazySourceFiles, LocalTree
from envbuild.util.errors import BadInputError

_SETUP_FILES = ("setup.py", "setup.cfg")


def read_setup_files(file: DependencyFile) -> DeclaredDependencies:
    """Return the dependencies that setuptools would find in the folder of ``file``."""
    if file.path.suffix.lower() == ".cfg":
        _check_setup_cfg(file.text)
    return _read_with_setup_files({}, file)


def read_pyproject_or_setup_files(file: DependencyFile) -> DeclaredDependencies:
    """Read a ``pyproject.toml``. If it leaves its dependencies to setuptools, read those too."""
    as_pixi_reads_it = read_pixi_pyproject(file)
    if as_pixi_reads_it:
        # pixi's lock is selected by environment, and not by group.
        as_pixi_reads_it.selected_groups.clear()
        return as_pixi_reads_it
    folder = file.path.parent
    document = parse_toml(file.text)
    try:
        return read_pyproject_document(document, file.extras, folder, file.matrix)
    except NoDependenciesError:
        if file.path.name != "pyproject.toml" or not _find_setup_files(folder):
            raise
    return _read_with_setup_files(document, file)


def _check_setup_cfg(text: str) -> None:
    try:
        configparser.RawConfigParser(strict=False).read_string(text)
    except configparser.Error as error:
        raise BadInputError(f"It is not valid: {' '.join(error.message.split())[:200]}") from error


def _read_with_setup_files(document: dict[str, Any], file: DependencyFile) -> DeclaredDependencies:
    """Read a parsed ``pyproject.toml``, with the setup files in place of its ``[project]``."""
    folder = file.path.parent
    files = LazySourceFiles(LocalTree(folder))
    script = SetupScript(files.get("setup.py", ""))
    project = _read_as_project_table(files, script, file.matrix)
    declared = read_pyproject_document(
        document | {"project": project}, file.extras, folder, file.matrix
    )
    declared.other_files += _find_setup_files(folder)
    if script.computes_argument("install_requires"):
        declared.notes.append(
            "setup.py computes some of its dependencies, and is never run on this machine. "
            "Name any that are missing."
        )
    return declared


def _find_setup_files(folder: Path) -> Sequence[Path]:
    """Return the ``setup.py`` and ``setup.cfg`` that a folder has."""
    return [folder / name for name in _SETUP_FILES if (folder / name).is_file()]


def _read_as_project_table(
    files: SourceFiles, script: SetupScript, matrix: Matrix
) -> dict[str, object]:
    """Return what the setup files declare, as the ``[project]`` table of a ``pyproject.toml``."""
    metadata = read_source_metadata(files, matrix, script)
    dependencies = []
    for line in metadata.requirements or ():
        requirement = try_parse_requirement(line)
        # This leaves out the extras' requirements, whose markers are false without the extra.
        if requirement is None or applicable_pythons(requirement, matrix=matrix):
            dependencies.append(line)

    if not dependencies and isinstance(script.setup_argument("install_requires"), ComputedValue):
        raise NoDependenciesError(
            "setup.py computes its dependencies, and envbuild never runs it on this machine.",
            "Name the dependencies, or list them in a requirements file.",
        )
    if not (dependencies or metadata.extras or metadata.name):
        raise NoDependenciesError(
            "It lists no dependencies that can be read without running code.",
            "Name the dependencies, or list them in a requirements file.",
        )
    return {
        "name": canonicalize_name(metadata.name or ""),
        "requires-python": metadata.requires_python or "",
        "dependencies": dependencies,
        "optional-dependencies": {
            extra: list(lines) for extra, lines in (metadata.extras or {}).items() if extra
        },
    }
