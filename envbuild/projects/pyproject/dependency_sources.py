"""Apply ``tool.uv.sources``, and its Poetry and PDM equivalents, to requirements.

A source says where a dependency comes from: a folder, git, a URL or a named index. Such a
dependency is never taken from the default index, which may have an unrelated package of the same
name.
"""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from envbuild.matrix.tables import Matrix
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.markers import applicable_pythons, marker_for_pythons, with_marker
from envbuild.projects.pyproject.named_indexes import (
    ProjectIndex,
    is_part_of_framework,
    pin_to_named_index,
    read_project_indexes,
)
from envbuild.projects.pyproject.poetry import read_poetry_dependencies
from envbuild.projects.pyproject.source_tree import SourceTree, normalize_path
from envbuild.projects.pyproject.table_values import get_table, get_tables
from envbuild.projects.pyproject.uv_workspace import find_workspace
from envbuild.util.errors import BadInputError

_POETRY_SOURCE_KEYS = ("path", "file", "git", "url", "source")
# How PDM and Hatch write the project's folder in a requirement.
_PROJECT_ROOT = re.compile(r"(?:file:/*\$\{PROJECT_ROOT\}|\{root:uri\})/?(?P<path>[^#]*)")


class _SourceEntry(NamedTuple):
    """One entry of ``tool.uv.sources``, or one Poetry dependency that has a source."""

    fields: dict[str, Any]
    base_folder: PurePosixPath
    """The folder that a relative path in ``fields`` starts from."""
    marker: str | None = None
    only_for: str | None = None
    """The extra or group that the entry is limited to."""


class DependencySources:
    """Says where each dependency of a project comes from: a folder, git, a URL or a named index.

    If the project is in a uv workspace, the sources in the workspace's root project apply too.
    """

    def __init__(
        self, document: dict[str, Any], tree: SourceTree, *, editable: bool, matrix: Matrix
    ) -> None:
        """Read the sources from ``document``, a parsed ``pyproject.toml``.

        ``tree`` gives access to the files around it. If ``editable`` is false, no dependency is
        installed in editable mode, even if its source asks for that.
        """
        self.matrix = matrix
        self._tree = tree
        self._allows_editable = editable
        self.workspace = find_workspace(document, tree)
        root = self.workspace.root
        self.indexes = read_project_indexes(document, tree.folder)
        if root != tree.folder:
            self.indexes += read_project_indexes(self.workspace.document, root)
        # Four kinds of source follow. If a package has several, the later one replaces the earlier.
        self._entries = {
            name: [_SourceEntry({"workspace": True}, root)] for name in self.workspace.members
        }
        self._entries |= _read_uv_sources(self.workspace.document, root)
        self._entries |= _read_poetry_sources(document, tree.folder)
        self._entries |= _read_uv_sources(document, tree.folder)

    def member_constraints(self) -> list[str]:
        """Return a ``name @ URL`` constraint for each other member of the uv workspace.

        If any package requires a member, even indirectly, it then comes from the member's folder.
        """
        constraints = []
        for name, folder in self.workspace.members.items():
            if folder != self._tree.folder and not is_part_of_framework(name, self.matrix):
                constraints.append(f"{name} @ {self._tree.url_of(folder, editable=False)}")
        return constraints

    def has_source(self, requirement: Requirement) -> bool:
        """Return whether the requirement may come from somewhere other than the usual indexes."""
        name = requirement.name
        return bool(requirement.url or name in self._entries or self._find_pdm_indexes(name))

    def apply_source(
        self, requirement: Requirement, selected: Collection[str], declared: DeclaredDependencies
    ) -> list[Requirement]:
        """Return the requirement as ``name @ URL`` if its source is a path, git or a URL.

        The result is a list, because different Python versions may have different sources. It is
        empty if the requirement applies to no Python. ``selected`` names the extras and groups in
        use. If the source is a named index, no URL is set, and the index is added to
        ``declared.indexes``.
        """
        name = requirement.name
        remaining = applicable_pythons(requirement, selected, matrix=self.matrix)
        if not remaining:
            return []
        for index in self._find_pdm_indexes(name):
            pin_to_named_index(name, index.name, self.indexes, declared, self.matrix)

        results = []
        for entry in self._select_entries(name, selected):
            condition = with_marker(Requirement(name), entry.marker)
            matching = applicable_pythons(condition, selected, matrix=self.matrix)
            pythons = [python for python in remaining if python in matching]
            if not pythons:
                continue
            remaining = [python for python in remaining if python not in pythons]
            result = self._limit_to_pythons(requirement, pythons)
            index_name = entry.fields.get("index") or entry.fields.get("source")
            if index_name:
                pin_to_named_index(name, str(index_name), self.indexes, declared, self.matrix)
            else:
                result.url = self._url_of_entry(name, entry)
                result.specifier = SpecifierSet()
            results.append(result)
            if not remaining:
                return results

        # On the remaining Python versions, the requirement stays as it was written.
        result = self._limit_to_pythons(requirement, remaining)
        if result.url:
            result.url = self._expand_project_root(result.url)
        return [*results, result]

    def _select_entries(self, package: str, selected: Collection[str]) -> list[_SourceEntry]:
        """Return a package's sources: those for the selected extras or groups, then the others.

        A source that is limited to an unselected extra or group is left out.
        """
        entries = self._entries.get(package, [])
        specific = [entry for entry in entries if entry.only_for and entry.only_for in selected]
        general = [entry for entry in entries if entry.only_for is None]
        return specific + general

    def _limit_to_pythons(self, requirement: Requirement, pythons: list[str]) -> Requirement:
        limited = Requirement(str(requirement))
        limited.marker = marker_for_pythons(pythons, self.matrix)
        return limited

    def _find_pdm_indexes(self, package: str) -> list[ProjectIndex]:
        """Return the indexes that PDM's ``include_packages`` setting assigns this package to."""
        return [
            index
            for index in self.indexes
            if index.package and fnmatchcase(package, canonicalize_name(index.package))
        ]

    def _url_of_entry(self, package: str, entry: _SourceEntry) -> str:
        """Return the URL for a source that is a workspace member, a path, git or a URL."""
        fields = entry.fields
        if fields.get("workspace") is True:
            if package not in self.workspace.members:
                raise BadInputError(
                    f"{package} must come from the uv workspace, which has no member of that name.",
                    "Check tool.uv.workspace.members, and that the member's folder is there.",
                )
            editable = self._allows_editable and fields.get("editable", True)
            return self._tree.url_of(self.workspace.members[package], editable=editable)
        if fields.keys() & {"path", "file"} and "git" not in fields:
            path = str(fields.get("path") or fields.get("file")).replace("\\", "/")
            # Poetry's word for editable is "develop".
            wants_editable = bool(fields.get("editable") or fields.get("develop"))
            editable = self._allows_editable and wants_editable
            return self._tree.url_of(normalize_path(entry.base_folder / path), editable=editable)

        fragment = f"#subdirectory={fields['subdirectory']}" if "subdirectory" in fields else ""
        if "git" in fields and "path" not in fields:
            url = "git+" + str(fields["git"]).removeprefix("git+")
            for key in ("rev", "tag", "branch"):
                if key in fields:
                    return f"{url}@{fields[key]}{fragment}"
            return url + fragment
        if "url" in fields:
            return f"{fields['url']}{fragment}"
        raise BadInputError(
            f"The source of {package} has keys that envbuild cannot follow: {', '.join(fields)}.",
            "A source has one of workspace = true, path, git, url or index.",
        )

    def _expand_project_root(self, url: str) -> str:
        match = _PROJECT_ROOT.match(url)
        if not match:
            return url
        return self._tree.url_of(normalize_path(self._tree.folder / match["path"]), editable=False)


def _read_uv_sources(
    document: dict[str, Any], folder: PurePosixPath
) -> dict[str, list[_SourceEntry]]:
    table = get_table(document, "tool", "uv", "sources")
    sources: dict[str, list[_SourceEntry]] = {}
    for name in table:
        entries = []
        for fields in get_tables(table, name):
            extra_or_group = fields.get("extra") or fields.get("group")
            only_for = canonicalize_name(str(extra_or_group)) if extra_or_group else None
            entries.append(_SourceEntry(fields, folder, fields.get("marker"), only_for))
        sources[canonicalize_name(name)] = entries
    return sources


def _read_poetry_sources(
    document: dict[str, Any], folder: PurePosixPath
) -> dict[str, list[_SourceEntry]]:
    sources: dict[str, list[_SourceEntry]] = {}
    for dependency in read_poetry_dependencies(get_table(document, "tool", "poetry")):
        if any(key in dependency.fields for key in _POETRY_SOURCE_KEYS):
            only_for = dependency.group or None
            entry = _SourceEntry(dependency.fields, folder, dependency.marker, only_for)
            sources.setdefault(dependency.name, []).append(entry)
    return sources
