"""Read the dependencies, extras and groups of a ``pyproject.toml``, whichever tool it is for.

Both ``-r pyproject.toml`` and the reading of a source package's metadata use this module.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from envbuild.matrix.tables import Matrix
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.markers import try_parse_requirement, with_marker
from envbuild.projects.pyproject.poetry import (
    MAIN_GROUP,
    read_poetry_dependencies,
    read_poetry_extras,
    read_poetry_python,
)
from envbuild.projects.pyproject.table_values import find_key, get_table, get_texts
from envbuild.projects.python_range import parse_python_range
from envbuild.util.errors import BadInputError, quoted


class IncludedFile(NamedTuple):
    """A dependency entry that includes a requirements file. ``path`` is relative to the project."""

    path: str


class IncludedGroup(NamedTuple):
    """A dependency entry that includes an extra or a dependency group, by its normalised name."""

    name: str


DependencyEntry = str | IncludedFile | IncludedGroup


@dataclass
class DependencyLists:
    """All dependency lists of one project. The names of extras and groups are normalised."""

    main: list[DependencyEntry] | None = None
    """The dependencies that are not in any extra or group.

    None if the file leaves them to ``setup.py`` or to a plugin.
    """
    extras: dict[str, list[DependencyEntry]] = field(default_factory=dict)
    groups: dict[str, list[DependencyEntry]] = field(default_factory=dict)


def read_requires_python(document: dict[str, Any], matrix: Matrix) -> str:
    """Return the specifier for Python, from both ``requires-python`` and Poetry's ``python``."""
    ranges = get_texts(get_table(document, "project"), "requires-python")
    standard = parse_python_range(",".join(ranges))
    poetry = read_poetry_python(get_table(document, "tool", "poetry"), matrix)
    return ",".join(filter(None, [standard, poetry]))


def read_dependency_lists(
    document: dict[str, Any], declared: DeclaredDependencies
) -> DependencyLists:
    """Read the main dependencies, the extras and the dependency groups of a ``pyproject.toml``.

    Any entry that had to be changed or ignored is noted in ``declared``.
    """
    project = get_table(document, "project")
    poetry = get_table(document, "tool", "poetry")
    lists = _read_poetry_lists(poetry, declared)
    if find_key(project, "dependencies"):
        standard = _with_poetry_versions(get_texts(project, "dependencies"), poetry, declared)
        # Poetry falls back to its own table if the standard list is empty.
        lists.main = standard or lists.main or []
    elif project and "dependencies" not in get_texts(project, "dynamic") and lists.main is None:
        # By PEP 621, a field that is neither given nor dynamic is empty.
        lists.main = []
    extras = get_table(project, "optional-dependencies")
    for name in extras:
        entries = _with_poetry_versions(get_texts(extras, name), poetry, declared)
        lists.extras.setdefault(canonicalize_name(name), []).extend(entries)
    _add_dynamic_lists(lists, get_table(document, "tool"))
    _add_dependency_groups(lists, document)
    return lists


def _read_poetry_lists(poetry: dict[str, Any], declared: DeclaredDependencies) -> DependencyLists:
    lists = DependencyLists()
    for name in get_table(poetry, "group"):
        included = get_texts(get_table(poetry, "group", name), "include-groups")
        lists.groups[canonicalize_name(name)] = [
            IncludedGroup(canonicalize_name(other)) for other in included
        ]
    main: list[DependencyEntry] = []
    for dependency in read_poetry_dependencies(poetry):
        if dependency.group != MAIN_GROUP:
            group = lists.groups.setdefault(dependency.group, [])
            group.append(str(dependency.to_requirement(declared)))
        elif not dependency.fields.get("optional"):
            main.append(str(dependency.to_requirement(declared)))
    if find_key(poetry, "dependencies"):
        lists.main = main
    for name, lines in read_poetry_extras(poetry, declared).items():
        lists.extras[name] = list(lines)
    return lists


def _with_poetry_versions(
    lines: list[str], poetry: dict[str, Any], declared: DeclaredDependencies
) -> list[DependencyEntry]:
    """Return ``lines``, plus the version ranges that ``[tool.poetry]`` gives for the same packages.

    ``lines`` are requirements from ``[project]``. If a file lists dependencies in both tables,
    Poetry's table adds no package, and can only narrow the versions.
    """
    with_version = []
    for dependency in read_poetry_dependencies(poetry):
        if dependency.group == MAIN_GROUP and "version" in dependency.fields:
            with_version.append(dependency)
    entries: list[DependencyEntry] = list(lines)
    if not with_version:
        return entries
    for line in lines:
        requirement = try_parse_requirement(line)
        for dependency in with_version:
            if requirement and dependency.name == requirement.name:
                narrowed = with_marker(dependency.to_requirement(declared), requirement.marker)
                entries.append(str(narrowed))
    return entries


def _add_dynamic_lists(lists: DependencyLists, tools: dict[str, Any]) -> None:
    """Add the dependencies that are kept in separate requirements files to ``lists``.

    setuptools and Hatch name those files in ``tools``, the ``[tool]`` table.
    """
    setuptools = get_table(tools, "setuptools", "dynamic")
    hatch = get_table(tools, "hatch", "metadata", "hooks", "requirements_txt")
    main_files = [
        *get_texts(get_table(setuptools, "dependencies"), "file"),
        *get_texts(hatch, "files"),
        *get_texts(hatch, "filename"),
    ]
    if main_files:
        lists.main = [IncludedFile(path) for path in main_files]

    files_of_extras = []
    setuptools_extras = get_table(setuptools, "optional-dependencies")
    for name in setuptools_extras:
        files_of_extras.append((name, get_texts(get_table(setuptools_extras, name), "file")))
    hatch_extras = get_table(hatch, "optional-dependencies")
    for name in hatch_extras:
        files_of_extras.append((name, get_texts(hatch_extras, name)))
    for name, files in files_of_extras:
        lists.extras.setdefault(canonicalize_name(name), []).extend(map(IncludedFile, files))


def _add_dependency_groups(lists: DependencyLists, document: dict[str, Any]) -> None:
    """Add the groups of PEP 735, and the ``dev-dependencies`` of uv and PDM.

    ``packaging.dependency_groups`` is too strict for this: it refuses PDM's ``-e`` entries, and
    includes of a Poetry group or of ``dev-dependencies``.
    """
    for name, entries in get_table(document, "dependency-groups").items():
        invalid = f"The dependency group {quoted(name)} must be a list of requirements."
        if not isinstance(entries, list):
            raise BadInputError(invalid)
        group = lists.groups.setdefault(canonicalize_name(name), [])
        for entry in entries:
            if isinstance(entry, str):
                group.append(entry)
            elif isinstance(entry, dict) and isinstance(entry.get("include-group"), str):
                group.append(IncludedGroup(canonicalize_name(entry["include-group"])))
            else:
                raise BadInputError(invalid)
    dev_dependencies = get_texts(get_table(document, "tool", "uv"), "dev-dependencies")
    if dev_dependencies:
        lists.groups.setdefault("dev", []).extend(dev_dependencies)
    pdm_groups = get_table(document, "tool", "pdm", "dev-dependencies")
    for name in pdm_groups:
        lists.groups.setdefault(canonicalize_name(name), []).extend(get_texts(pdm_groups, name))
