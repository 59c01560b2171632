"""Read ``-r setup.py`` and ``-r setup.cfg``, without running the script."""

from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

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

SETUP_FILES = ("setup.py", "setup.cfg")


def read_setup_files(file: DependencyFile) -> DeclaredDependencies:
    """Return the dependencies that setuptools would find in the folder of ``file``."""
    files = LazySourceFiles(LocalTree(file.path.parent))
    return read_pyproject_document(
        {"project": _read_as_project_table(files, file)}, file.extras, file.path.parent, file.matrix
    )


def read_pyproject_or_setup_files(file: DependencyFile) -> DeclaredDependencies:
    """Read a ``pyproject.toml``. If it leaves its dependencies to setuptools, read those too."""
    as_pixi_reads_it = read_pixi_pyproject(file)
    if as_pixi_reads_it:
        return as_pixi_reads_it
    folder = file.path.parent
    document = parse_toml(file.text)
    try:
        return read_pyproject_document(document, file.extras, folder, file.matrix)
    except NoDependenciesError:
        if file.path.name != "pyproject.toml" or not find_setup_files(folder):
            raise
    document["project"] = _read_as_project_table(LazySourceFiles(LocalTree(folder)), file)
    declared = read_pyproject_document(document, file.extras, folder, file.matrix)
    declared.other_files += find_setup_files(folder)
    return declared


def find_setup_files(folder: Path) -> Sequence[Path]:
    """Return the ``setup.py`` and ``setup.cfg`` that a folder has."""
    return [folder / name for name in SETUP_FILES if (folder / name).is_file()]


def _read_as_project_table(files: SourceFiles, file: DependencyFile) -> dict[str, object]:
    """Return what the setup files declare, as the ``[project]`` table of a ``pyproject.toml``."""
    script = SetupScript(files.get("setup.py", ""))
    metadata = read_source_metadata(files, file.matrix, script)
    dependencies = []
    for line in metadata.requirements or ():
        requirement = try_parse_requirement(line)
        # This leaves out the extras' requirements, whose markers are false without the extra.
        if requirement is None or applicable_pythons(requirement, matrix=file.matrix):
            dependencies.append(line)

    if not dependencies and isinstance(script.setup_argument("install_requires"), ComputedValue):
        raise BadInputError(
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
