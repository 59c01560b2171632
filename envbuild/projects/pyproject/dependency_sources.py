"""Where a project says that its dependencies come from: a folder, git, a URL or a named index.

The default index may hold a stranger's package of the same name, so it never stands in for one.
"""

import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from envbuild.matrix.tables import GLOBAL, Matrix
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.markers import applicable_pythons, marker_for_pythons, with_marker
from envbuild.projects.pyproject.named_indexes import (
    ProjectIndex,
    has_framework_builds,
    is_default_name,
    is_part_of_framework,
    read_project_indexes,
    refuse_non_nvidia_indexes,
)
from envbuild.projects.pyproject.poetry import read_poetry_dependencies
from envbuild.projects.pyproject.source_tree import SourceTree, normalized
from envbuild.projects.pyproject.table_values import table, tables
from envbuild.projects.pyproject.uv_workspace import find_workspace
from envbuild.util.errors import BadInputError, quoted

_POETRY_KEYS = ("path", "file", "git", "url", "source")
# How PDM and Hatch write the project's folder in a requirement.
_PROJECT_ROOT = re.compile(r"(?:file:/*\$\{PROJECT_ROOT\}|\{root:uri\})/?([^#]*)")


class _Source(NamedTuple):
    """One entry of ``tool.uv.sources``, or one Poetry dependency."""

    fields: dict[str, Any]
    folder: PurePosixPath
    """Where its relative path starts."""
    marker: str | None = None
    only_for: str | None = None
    """The extra or group to which it is limited."""


class DependencySources:
    """The sources of one project, with those that it inherits from its workspace's root."""

    def __init__(
        self, document: dict[str, Any], tree: SourceTree, *, editable: bool, matrix: Matrix = GLOBAL
    ) -> None:
        """``editable`` is whether a folder may be installed as editable where the project says."""
        self._tree, self._editable = tree, editable
        self.workspace = find_workspace(document, tree)
        root = self.workspace.root
        self.indexes = read_project_indexes(document, tree.folder)
        if root != tree.folder:
            self.indexes += read_project_indexes(self.workspace.document, root)
        self._sources = {
            name: [_Source({"workspace": True}, root)] for name in self.workspace.members
        }
        self._sources |= _uv_sources(self.workspace.document, root)
        self._sources |= _poetry_sources(document, tree.folder)
        self._sources |= _uv_sources(document, tree.folder)

    def member_constraints(self) -> list[str]:
        """Return a constraint for each other member, since any package may require one."""
        return [
            f"{name} @ {self._tree.url_of(folder, editable=False)}"
            for name, folder in self.workspace.members.items()
            if folder != self._tree.folder and not is_part_of_framework(name)
        ]

    def has_source(self, requirement: Requirement) -> bool:
        """Whether the requirement may come from somewhere other than the usual indexes."""
        name = requirement.name
        return bool(requirement.url or name in self._sources or self._bound_indexes(name))

    def locate(
        self, requirement: Requirement, selected: Collection[str], found: DeclaredDependencies
    ) -> list[Requirement]:
        """Return the requirement with its URL, if it has one, for each Python that needs it.

        ``selected`` names the extras and groups in use. ``found`` gets the named index, if any.
        """
        remaining = applicable_pythons(requirement, selected)
        located = []
        for index in self._bound_indexes(requirement.name) if remaining else ():
            self._pin(requirement.name, index.name, found)
        sources = [
            source
            for source in self._sources.get(requirement.name, [])
            if source.only_for is None or source.only_for in selected
        ]
        # The source of an extra or group comes before a general one.
        sources.sort(key=lambda source: source.only_for is None)
        for source in [*sources, None]:
            condition = with_marker(Requirement(requirement.name), source and source.marker)
            pythons = [p for p in applicable_pythons(condition, selected) if p in remaining]
            if not pythons:
                continue
            remaining = [python for python in remaining if python not in pythons]
            item = Requirement(str(requirement))
            item.marker = marker_for_pythons(pythons)
            if source is None:
                item.url = item.url and self._with_project_root(item.url)
            elif index_name := source.fields.get("index") or source.fields.get("source"):
                self._pin(item.name, str(index_name), found)
            else:
                item.url = self._url_of(item.name, source)
                item.specifier = SpecifierSet()
            located.append(item)
        return located

    def _bound_indexes(self, name: str) -> list[ProjectIndex]:
        """PDM binds packages to an index by patterns of their names."""
        return [
            index
            for index in self.indexes
            if index.package and fnmatchcase(name, canonicalize_name(index.package))
        ]

    def _pin(self, package: str, index_name: str, found: DeclaredDependencies) -> None:
        named = (index for index in self.indexes if index.name.lower() == index_name.lower())
        index = next(named, None)
        if index is None and is_default_name(index_name):
            return
        refuse_non_nvidia_indexes([index.url] if index else [])
        if is_part_of_framework(package) and (index is None or has_framework_builds(index.url)):
            start = "The target or --cuda, and not the index named for them, chooses the build of"
            found.changed.append((start, package))
        elif index is None:
            raise BadInputError(
                f"{package} must come from the index {quoted(index_name)}, which is not defined.",
                "Give its name and url under [[tool.uv.index]] or [[tool.poetry.source]].",
            )
        else:
            found.indexes.append(index._replace(priority="explicit", package=package))

    def _url_of(self, package: str, source: _Source) -> str:
        fields = source.fields
        if fields.get("workspace") is True:
            if package not in self.workspace.members:
                raise BadInputError(
                    f"{package} must come from the uv workspace, which has no member of that name.",
                    "Check tool.uv.workspace.members, and that the member's folder is there.",
                )
            editable = self._editable and fields.get("editable", True)
            return self._tree.url_of(self.workspace.members[package], editable=editable)
        if fields.keys() & {"path", "file"} and "git" not in fields:
            path = str(fields.get("path") or fields.get("file")).replace("\\", "/")
            editable = self._editable and bool(fields.get("editable") or fields.get("develop"))
            return self._tree.url_of(normalized(source.folder / path), editable=editable)
        fragment = f"#subdirectory={fields['subdirectory']}" if "subdirectory" in fields else ""
        if "git" in fields and "path" not in fields:
            revisions = [f"@{fields[key]}" for key in ("rev", "tag", "branch") if key in fields]
            repository = str(fields["git"]).removeprefix("git+")
            return f"git+{repository}{''.join(revisions[:1])}{fragment}"
        if "url" in fields:
            return f"{fields['url']}{fragment}"
        raise BadInputError(
            f"The source of {package} has keys that envbuild cannot follow: {', '.join(fields)}.",
            "A source has one of workspace = true, path, git, url or index.",
        )

    def _with_project_root(self, url: str) -> str:
        relative = _PROJECT_ROOT.match(url)
        if not relative:
            return url
        return self._tree.url_of(normalized(self._tree.folder / relative[1]), editable=False)


def _uv_sources(document: dict[str, Any], folder: PurePosixPath) -> dict[str, list[_Source]]:
    listed = table(document, "tool", "uv", "sources")
    return {
        canonicalize_name(name): list(_uv_entries(tables(listed, name), folder)) for name in listed
    }


def _uv_entries(entries: list[dict[str, Any]], folder: PurePosixPath) -> Iterator[_Source]:
    for fields in entries:
        only_for = fields.get("extra") or fields.get("group")
        group = canonicalize_name(str(only_for)) if only_for else None
        yield _Source(fields, folder, fields.get("marker"), group)


def _poetry_sources(document: dict[str, Any], folder: PurePosixPath) -> dict[str, list[_Source]]:
    sources: dict[str, list[_Source]] = {}
    for dependency in read_poetry_dependencies(table(document, "tool", "poetry")):
        if any(key in dependency.fields for key in _POETRY_KEYS):
            source = _Source(dependency.fields, folder, dependency.marker, dependency.group or None)
            sources.setdefault(dependency.name, []).append(source)
    return sources
