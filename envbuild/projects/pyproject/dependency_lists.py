"""The dependencies, extras and groups of a ``pyproject.toml``, whichever tool it is written for."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from envbuild.matrix.tables import GLOBAL, Matrix
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.markers import try_parse_requirement, with_marker
from envbuild.projects.pyproject.poetry import (
    MAIN_GROUP,
    read_poetry_dependencies,
    read_poetry_extras,
    read_poetry_python,
)
from envbuild.projects.pyproject.table_values import spelt, table, texts
from envbuild.projects.python_range import parse_python_range
from envbuild.util.errors import BadInputError, quoted


class IncludedFile(NamedTuple):
    """A requirements file, by its path from the project's folder."""

    path: str


class IncludedGroup(NamedTuple):
    name: str


DependencyEntry = str | IncludedFile | IncludedGroup


@dataclass
class DependencyLists:
    """The names of extras and groups are normalised."""

    main: list[DependencyEntry] | None = None
    """None where the file leaves them to ``setup.py`` or to a plugin."""
    extras: dict[str, list[DependencyEntry]] = field(default_factory=dict)
    groups: dict[str, list[DependencyEntry]] = field(default_factory=dict)


def read_requires_python(document: dict[str, Any], matrix: Matrix = GLOBAL) -> str:
    """Return the specifier. Poetry's ``python`` may narrow the standard key, so both hold."""
    standard = parse_python_range(",".join(texts(table(document, "project"), "requires-python")))
    poetry = read_poetry_python(table(document, "tool", "poetry"))
    return ",".join(filter(None, [standard, poetry]))


def read_dependency_lists(document: dict[str, Any], found: DeclaredDependencies) -> DependencyLists:
    """Read every list. ``found`` gets a note on whatever is not carried over as written."""
    lists = DependencyLists()
    project, poetry = table(document, "project"), table(document, "tool", "poetry")
    _add_poetry_lists(lists, poetry, found)
    if spelt(project, "dependencies") in project:
        standard = _with_poetry_versions(texts(project, "dependencies"), poetry, found)
        # Poetry falls back to its own table where the standard list is empty.
        lists.main = standard or lists.main or []
    elif project and "dependencies" not in texts(project, "dynamic") and lists.main is None:
        lists.main = []
    optional = table(project, "optional-dependencies")
    for name in optional:
        entries = _with_poetry_versions(texts(optional, name), poetry, found)
        lists.extras.setdefault(canonicalize_name(name), []).extend(entries)
    _add_dynamic_lists(lists, table(document, "tool"))
    _add_groups(lists, document)
    return lists


def _add_poetry_lists(
    lists: DependencyLists, poetry: dict[str, Any], found: DeclaredDependencies
) -> None:
    main: list[DependencyEntry] = []
    for name in table(poetry, "group"):
        included = texts(table(poetry, "group", name), "include-groups")
        lists.groups[canonicalize_name(name)] = [
            IncludedGroup(canonicalize_name(other)) for other in included
        ]
    for dependency in read_poetry_dependencies(poetry):
        if dependency.group != MAIN_GROUP:
            lists.groups.setdefault(dependency.group, []).append(str(dependency.requirement(found)))
        elif not dependency.fields.get("optional"):
            main.append(str(dependency.requirement(found)))
    if spelt(poetry, "dependencies") in poetry:
        lists.main = main
    for name, lines in read_poetry_extras(poetry, found).items():
        lists.extras[name] = list(lines)


def _with_poetry_versions(
    lines: list[str], poetry: dict[str, Any], found: DeclaredDependencies
) -> list[DependencyEntry]:
    """Beside a standard list, Poetry's table adds no package, but may narrow a version."""
    narrowing = [
        dependency
        for dependency in read_poetry_dependencies(poetry)
        if dependency.group == MAIN_GROUP and "version" in dependency.fields
    ]
    entries: list[DependencyEntry] = list(lines)
    for requirement in filter(None, map(try_parse_requirement, lines if narrowing else [])):
        for dependency in narrowing:
            if dependency.name == requirement.name:
                entries.append(str(with_marker(dependency.requirement(found), requirement.marker)))
    return entries


def _add_dynamic_lists(lists: DependencyLists, tools: dict[str, Any]) -> None:
    """Add the lists that setuptools or Hatch reads from requirements files."""
    setuptools = table(tools, "setuptools", "dynamic")
    hatch = table(tools, "hatch", "metadata", "hooks", "requirements_txt")
    files = texts(table(setuptools, "dependencies"), "file")
    files += texts(hatch, "files") + texts(hatch, "filename")
    if files:
        lists.main = list(map(IncludedFile, files))
    extras = [
        (name, texts(table(setuptools, "optional-dependencies", name), "file"))
        for name in table(setuptools, "optional-dependencies")
    ]
    hatch_extras = table(hatch, "optional-dependencies")
    extras += [(name, texts(hatch_extras, name)) for name in hatch_extras]
    for name, files in extras:
        lists.extras.setdefault(canonicalize_name(name), []).extend(map(IncludedFile, files))


def _add_groups(lists: DependencyLists, document: dict[str, Any]) -> None:
    for name, entries in table(document, "dependency-groups").items():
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
    if older := texts(table(document, "tool", "uv"), "dev-dependencies"):
        lists.groups.setdefault("dev", []).extend(older)


Entry = DependencyEntry  # ALIAS
