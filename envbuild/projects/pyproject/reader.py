"""``pyproject.toml``: what a project depends on, without the project itself."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.compatibility.smallest_change import NEVER
from envbuild.matrix.tables import GLOBAL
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
from envbuild.projects.pyproject.table_values import spelt, table, texts
from envbuild.projects.requirements_syntax import logical_lines
from envbuild.util.errors import BadInputError, did_you_mean, quoted

_READ = ("dependencies", "optional-dependencies", "requires-python")
# Settings that change what the project's own tool would lock.
_UNREAD_SETTINGS = (
    ("pixi", "dependencies"),
    ("pixi", "pypi-dependencies"),
    ("pdm", "dev-dependencies"),
    ("pdm", "resolution"),
    ("uv", "dependency-metadata"),
    ("uv", "exclude-newer"),
    ("uv", "prerelease"),
    ("uv", "resolution"),
)


def from_pyproject(text: str, extras: Sequence[str], folder: Path = Path()) -> DeclaredDependencies:
    """Read the ``pyproject.toml`` in ``folder``. ``extras`` names extras and groups alike."""
    document, found = parse_toml(text), DeclaredDependencies()
    lists = read_dependency_lists(document, found)
    if lists.main is None and not extras:
        raise _nothing_listed(document)
    selection = _Selection(lists, _project_name(document))
    entries = list(selection.expand(lists.main or []))
    entries += selection.expand([IncludedGroup(canonicalize_name(extra)) for extra in extras])
    tree = LocalTree(folder)
    sources = DependencySources(document, tree, editable=True)
    for entry in entries:
        if isinstance(entry, str):
            found.lines += _located(entry, sources, selection.names, found)
            continue
        found.lines.append(f"-r {shlex.quote(entry.path)}")
        # The sources also apply to the requirements in that file.
        for _, line in logical_lines(tree.read_file(tree.folder / entry.path) or ""):
            located = _located(line, sources, selection.names, found)
            found.lines += located if located != [line] else []
    found.requires_python = read_requires_python(document)
    if not entries:
        found.notes.append("It lists no dependencies.")
    if others := sorted({*lists.extras, *lists.groups} - selection.names):
        found.notes.append(
            "These extras and groups go in only when named, like "
            f"-r 'pyproject.toml[{others[0]}]': {', '.join(others)}."
        )
    add_project_settings(document, sources, found)
    found.constraints += sources.member_constraints()
    return found


def add_project_settings(
    document: dict[str, Any], sources: DependencySources, found: DeclaredDependencies
) -> None:
    """Add the indexes, constraints and overrides, which hold for all packages of a project."""
    found.indexes += [index for index in sources.indexes if index.priority != "explicit"]
    # uv reads these only from the root of a workspace.
    uv = table(sources.workspace.document, "tool", "uv")
    found.constraints += texts(uv, "constraint-dependencies")
    for line in texts(uv, "constraint-dependencies"):
        # A source for a package that only other packages require.
        for located in _located(line, sources, (), found):
            found.overrides += [located] if " @ " in located else []
    for line in texts(uv, "override-dependencies"):
        found.overrides += _located(line, sources, (), found)
    found.overrides += [f"{name}; {NEVER}" for name in texts(uv, "exclude-dependencies")]
    found.changed += [("These keys are not read", key) for key in _unread_keys(document)]


def _located(
    line: str, sources: DependencySources, selected: Collection[str], found: DeclaredDependencies
) -> list[str]:
    """Return the line with its source applied, and add the index that it names to ``found``."""
    requirement = try_parse_requirement(line)
    if requirement is None:
        return [line]
    if not sources.has_source(requirement):
        return [str(_for_extras(requirement, selected) or line)]
    return [str(each) for each in sources.locate(requirement, selected, found)]


def _for_extras(requirement: Requirement, selected: Collection[str]) -> Requirement | None:
    """Settle a marker that tests ``extra``, since no extra is known once the file is read."""
    if not re.search(r"\bextra\b", str(requirement.marker)):
        return None
    pythons = applicable_pythons(requirement, selected)
    settled = Requirement(str(requirement))
    settled.marker = marker_for_pythons(pythons) if pythons else Marker(NEVER)
    return settled


def _project_name(document: dict[str, Any]) -> str:
    names = texts(table(document, "project"), "name")
    names += texts(table(document, "tool", "poetry"), "name")
    return canonicalize_name(names[0]) if names else ""


def _unread_keys(document: dict[str, Any]) -> Iterator[str]:
    """Yield the keys that look like requirements, and are misspelt, misplaced or unsupported."""
    project = table(document, "project")
    for key in sorted(project.keys() - {spelt(project, known) for known in _READ})[:100]:
        if get_close_matches(key[:50], [*_READ, "requirements", "install_requires"], cutoff=0.75):
            yield f"project.{key}"
        elif isinstance(project[key], dict) and "dependencies" in project[key]:
            yield f"project.{key}.dependencies"
    for tool, key in _UNREAD_SETTINGS:
        if table(document, "tool", tool).get(key):
            yield f"tool.{tool}.{key}"


class _Selection:
    """The extras and groups in use. Each is read once, however they include each other."""

    def __init__(self, lists: DependencyLists, project: str) -> None:
        self._lists, self._project = lists, project
        self._expanded: dict[str, set[str]] = {}
        self.names: set[str] = set()

    def expand(self, entries: list[DependencyEntry]) -> Iterator[str | IncludedFile]:
        """Yield the entries, with each extra or group that they name replaced by its own."""
        # Each entry comes with the Python series for which its list was included.
        pending = [(entry, set(GLOBAL.pythons)) for entry in reversed(entries)]
        while pending:
            entry, pythons = pending.pop()
            requirement = try_parse_requirement(entry) if isinstance(entry, str) else None
            if isinstance(entry, IncludedGroup):
                done = self._expanded.setdefault(entry.name, set())
                if new := pythons - done:
                    done |= new
                    pending += [(each, new) for each in reversed(self._entries_of(entry.name))]
            elif requirement and requirement.name == self._project:
                limited = pythons.intersection(applicable_pythons(requirement))
                for extra in sorted(requirement.extras, reverse=True):
                    pending.append((IncludedGroup(canonicalize_name(extra)), limited))
            elif requirement and (marker := marker_for_pythons(sorted(pythons))):
                yield str(with_marker(requirement, marker))
            else:
                yield entry

    def _entries_of(self, name: str) -> list[DependencyEntry]:
        known = {*self._lists.extras, *self._lists.groups}
        if name not in known:
            hint = did_you_mean(name, known) if known else "It has none."
            raise BadInputError(f"It has no extra or group {quoted(name)}.", hint)
        self.names.add(name)
        return [*self._lists.extras.get(name, []), *self._lists.groups.get(name, [])]


def _nothing_listed(document: dict[str, Any]) -> BadInputError:
    if document.keys() & {"requires", "targets", "matrix"}:
        return BadInputError("It is envbuild's own project file.", "Give it with --project.")
    return BadInputError(
        "It lists no dependencies.",
        "If setup.py has them, give the project's folder as a requirement, like `envbuild make .`",
    )
