"""Read ``-r pyproject.toml``: the dependencies of a project, without the project itself."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from envbuild.compatibility.other_hardware import NEVER_MARKER
from envbuild.matrix.tables import Matrix
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import parse_toml
from envbuild.projects.markers import (
    applicable_pythons,
    marker_for_pythons,
    try_parse_requirement,
    with_marker,
)
from envbuild.projects.pyproject.dependency_lists import (
    DependencyEntry,
    DependencyLists,
    IncludedFile,
    IncludedGroup,
    read_dependency_lists,
    read_requires_python,
)
from envbuild.projects.pyproject.dependency_sources import DependencySources
from envbuild.projects.pyproject.source_tree import LocalTree
from envbuild.projects.pyproject.table_values import find_key, get_table, get_texts
from envbuild.projects.requirements_syntax import logical_lines
from envbuild.util.errors import BadInputError, did_you_mean, quoted

_SUPPORTED_PROJECT_KEYS = ("dependencies", "optional-dependencies", "requires-python")
# These change what the project's own tool would lock, so the user is told that they are ignored.
_UNSUPPORTED_TOOL_KEYS = (
    ("uv", "dependency-metadata"),
    ("uv", "exclude-newer"),
    ("uv", "no-binary"),
    ("uv", "prerelease"),
    ("uv", "resolution"),
)


class NoDependenciesError(BadInputError):
    """A manifest does not list the project's dependencies."""


def read_pyproject_dependencies(
    text: str, extras: Sequence[str], folder: Path, matrix: Matrix
) -> DeclaredDependencies:
    """Return the dependencies and settings in ``text``, the ``pyproject.toml`` of ``folder``.

    ``extras`` names the extras and dependency groups to add to the main dependencies.
    """
    return read_pyproject_document(parse_toml(text), extras, folder, matrix)


def read_pyproject_document(
    document: dict[str, Any], extras: Sequence[str], folder: Path, matrix: Matrix
) -> DeclaredDependencies:
    """Do what ``read_pyproject_dependencies`` does, for a file that is already parsed."""
    declared = DeclaredDependencies()
    lists = read_dependency_lists(document, declared)
    tree = LocalTree(folder)
    sources = DependencySources(document, tree, editable=True, matrix=matrix)
    if lists.main is None and "project" not in document and sources.workspace.members:
        # The root of a workspace that is no project stands for all its members.
        lists.main = list(sources.workspace.members)
    names = {canonicalize_name(extra) for extra in extras}
    if lists.main is None and not (names and names <= {*lists.extras, *lists.groups}):
        raise _no_dependencies_error(document)
    default_groups = _list_default_groups(document, lists) if names.isdisjoint(lists.groups) else []
    for group in default_groups:
        declared.note_change(
            "As with `uv sync --no-dev`, these default groups are installed", group
        )
    extras = [*extras, *default_groups]

    expander = _GroupExpander(lists, _read_project_name(document), matrix)
    requested_groups = [IncludedGroup(canonicalize_name(extra)) for extra in extras]
    entries = list(expander.expand_entries([*(lists.main or []), *requested_groups]))
    selected = expander.selected
    declared.selected_groups = sorted(selected)
    for entry in entries:
        if isinstance(entry, str):
            declared.lines += _apply_source(entry, sources, selected, declared)
            continue
        declared.lines.append(f"-r {shlex.quote(entry.path)}")
        # The sources also apply to the requirements in an included file.
        for _, line in logical_lines(tree.read_file(tree.folder / entry.path) or ""):
            with_source = _apply_source(line, sources, selected, declared)
            if with_source != [line]:
                declared.lines += with_source

    declared.requires_python = read_requires_python(document, matrix)
    if not entries:
        declared.notes.append("It lists no dependencies.")
    unselected = sorted({*lists.extras, *lists.groups} - selected)
    if unselected:
        declared.notes.append(
            "These extras and groups are installed only when named, like "
            f"-r 'pyproject.toml[{unselected[0]}]': {', '.join(unselected)}."
        )
    add_project_settings(document, sources, declared)
    declared.constraints += sources.member_constraints()
    return declared


def add_project_settings(
    document: dict[str, Any], sources: DependencySources, declared: DeclaredDependencies
) -> None:
    """Add a project's indexes, constraints and overrides to ``declared``.

    ``document`` is its parsed ``pyproject.toml``. An index for only certain packages is not added.
    """
    declared.indexes += [index for index in sources.indexes if index.priority != "explicit"]
    # uv reads these settings only from the root of a workspace.
    uv = get_table(sources.workspace.document, "tool", "uv")
    for line in get_texts(uv, "constraint-dependencies"):
        declared.constraints.append(line)
        # A constraint is how a project gives a source to an indirect dependency.
        for with_source in _apply_source(line, sources, (), declared):
            if " @ " in with_source:
                declared.overrides.append(with_source)
    for line in get_texts(uv, "override-dependencies"):
        declared.overrides += _apply_source(line, sources, (), declared)
    for name in get_texts(uv, "exclude-dependencies"):
        declared.overrides.append(f"{name}; {NEVER_MARKER}")
    pdm_resolution = get_table(document, "tool", "pdm", "resolution")
    for name, version in get_table(pdm_resolution, "overrides").items():
        declared.overrides.append(_format_pdm_override(name, str(version)))
    for name in get_texts(pdm_resolution, "excludes"):
        declared.overrides.append(f"{name}; {NEVER_MARKER}")
    declared.no_binary += get_texts(uv, "no-binary-package")
    declared.no_binary += get_texts(get_table(uv, "pip"), "no-binary")
    for key in _find_ignored_keys(document):
        declared.note_change("These keys are not read", key)


def _format_pdm_override(name: str, version: str) -> str:
    """Return one of PDM's overrides as a requirement. It has a version, a range or a URL."""
    if "://" in version:
        return f"{name} @ {version}"
    return f"{name}=={version}" if version[:1].isdecimal() else f"{name}{version}"


def _list_default_groups(document: dict[str, Any], lists: DependencyLists) -> list[str]:
    """Return the groups that ``uv sync --no-dev`` installs without being asked."""
    names = get_texts(get_table(document, "tool", "uv"), "default-groups")
    groups = lists.groups if names == ["all"] else map(canonicalize_name, names)
    return [group for group in groups if group != "dev"]


def _apply_source(
    line: str, sources: DependencySources, selected: Collection[str], declared: DeclaredDependencies
) -> list[str]:
    """Rewrite a requirement line with the path or URL that the project gives for its package.

    Several lines result if that location depends on the Python version. A marker that tests
    ``extra`` is evaluated for ``selected``, the extras and groups in use.
    """
    requirement = try_parse_requirement(line)
    if requirement is None:
        return [line]
    if sources.has_source(requirement):
        return [str(each) for each in sources.apply_source(requirement, selected, declared)]
    if not re.search(r"\bextra\b", str(requirement.marker)):
        return [line]
    # A marker that tests `extra` must be evaluated here, because later steps know no extras.
    pythons = applicable_pythons(requirement, selected, matrix=sources.matrix)
    requirement.marker = (
        marker_for_pythons(pythons, sources.matrix) if pythons else Marker(NEVER_MARKER)
    )
    return [str(requirement)]


def _read_project_name(document: dict[str, Any]) -> str:
    names = get_texts(get_table(document, "project"), "name")
    names += get_texts(get_table(document, "tool", "poetry"), "name")
    return canonicalize_name(names[0]) if names else ""


def _find_ignored_keys(document: dict[str, Any]) -> Iterator[str]:
    """Yield the keys that seem to list dependencies, but are misspelt, misplaced or unsupported."""
    project = get_table(document, "project")
    supported = {find_key(project, key) for key in _SUPPORTED_PROJECT_KEYS}
    lookalikes = [*_SUPPORTED_PROJECT_KEYS, "requirements", "install_requires"]
    other_keys = sorted(key for key in project if key not in supported)
    # Limit the number and the length of the keys, because comparing them is slow in a huge file.
    for key in other_keys[:100]:
        if get_close_matches(key[:50], lookalikes, cutoff=0.75):
            yield f"project.{key}"
        elif isinstance(project[key], dict) and "dependencies" in project[key]:
            yield f"project.{key}.dependencies"
    pixi = get_table(document, "tool", "pixi")
    if not pixi.keys() & {"workspace", "project"}:
        # pixi itself reads its tables only in a workspace.
        yield from (f"tool.pixi.{key}" for key in pixi if key.endswith("dependencies"))
    for tool, key in _UNSUPPORTED_TOOL_KEYS:
        if get_table(document, "tool", tool).get(key):
            yield f"tool.{tool}.{key}"


class _GroupExpander:
    """Expands references to extras and dependency groups, which may also include each other."""

    def __init__(self, lists: DependencyLists, project_name: str, matrix: Matrix) -> None:
        self._lists = lists
        self._project_name = project_name
        self._matrix = matrix
        self._expanded_for: dict[str, set[str]] = {}
        """The Python series for which each extra or group has been expanded."""
        self.selected: set[str] = set()
        """The extras and groups that have been used so far."""

    def expand_entries(self, entries: list[DependencyEntry]) -> Iterator[str | IncludedFile]:
        """Yield the entries in order, replacing each included extra or group with its contents."""
        # An extra can be included under a marker, so each entry carries the Pythons it applies to.
        stack = [(entry, set(self._matrix.pythons)) for entry in reversed(entries)]
        while stack:
            entry, pythons = stack.pop()
            if isinstance(entry, IncludedGroup):
                expanded_for = self._expanded_for.setdefault(entry.name, set())
                new_pythons = pythons - expanded_for
                if new_pythons:
                    expanded_for |= new_pythons
                    for included in reversed(self._select_group(entry.name)):
                        stack.append((included, new_pythons))
                continue

            requirement = try_parse_requirement(entry) if isinstance(entry, str) else None
            if requirement is None:
                yield entry
            elif requirement.name == self._project_name:
                # A project includes its own extras by requiring itself: my-project[train].
                applicable = applicable_pythons(requirement, matrix=self._matrix)
                for extra in sorted(requirement.extras, reverse=True):
                    group = IncludedGroup(canonicalize_name(extra))
                    stack.append((group, pythons.intersection(applicable)))
            else:
                marker = marker_for_pythons(sorted(pythons), self._matrix)
                yield str(with_marker(requirement, marker)) if marker else entry

    def _select_group(self, name: str) -> list[DependencyEntry]:
        """Mark an extra or a group as used, and return its entries."""
        known = {*self._lists.extras, *self._lists.groups}
        if name not in known:
            hint = did_you_mean(name, known) if known else "It defines no extras or groups."
            raise BadInputError(f"It has no extra or group {quoted(name)}.", hint)
        self.selected.add(name)
        return [*self._lists.extras.get(name, []), *self._lists.groups.get(name, [])]


def _no_dependencies_error(document: dict[str, Any]) -> BadInputError:
    if document.keys() & {"requires", "targets", "matrix"}:
        return BadInputError("It is envbuild's own project file.", "Give it with --project.")
    return NoDependenciesError(
        "It lists no dependencies.", "Name the file that has them with -r, or name the packages."
    )
