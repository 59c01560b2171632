"""Following the dependencies that a source takes from a folder, git, a URL or a named index.

The solver sees a source's requirements by name only. So each of these must be handed to it as
well, or it would take the default index's package of that name.
"""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec import structs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.compatibility.overrides import overridden
from envbuild.indexes import urls
from envbuild.locking.sdists.build_requirements import texts_in
from envbuild.model.direct_requirement import Direct, direct_of
from envbuild.model.request import Request, parse_requirement, without_secrets
from envbuild.projects.declared_dependencies import Declared
from envbuild.projects.markers import applicable_pythons, marker_for_pythons, requirement_or_none
from envbuild.projects.metadata.setup_py import Script
from envbuild.projects.metadata.source_metadata import (
    Texts,
    declared,
    lines_of,
    read_pyproject,
    table,
)
from envbuild.projects.project_file import at_key
from envbuild.projects.pyproject.dependency_lists import read_dependency_lists
from envbuild.projects.pyproject.dependency_sources import DependencySources
from envbuild.projects.pyproject.named_indexes import (
    ProjectIndex,
    check_hardware,
    is_part_of_framework,
)
from envbuild.projects.pyproject.reader import add_project_settings
from envbuild.projects.pyproject.source_tree import LocalTree, RemoteTree, SourceTree
from envbuild.util.errors import BadInputError


class LocalProjects(NamedTuple):
    request: Request
    """With what its local sources require by path or URL, at any depth."""
    indexes: list[ProjectIndex]


def follow_local_projects(request: Request) -> LocalProjects:
    """Read the request's local sources, without the network. A lock depends on all of this."""
    request = overridden(request)
    follower = DependencyFollower(request)
    waiting = list(map(Requirement, request.requirements))
    found: list[str] = []
    while waiting:
        for item in waiting:
            direct = direct_of(item)
            path = urls.local_path(direct.location) if direct and direct.kind != "git" else None
            if path and os.path.exists(path) and applicable_pythons(item):
                # Locking meets the same error, and reports it with more context.
                with suppress(BadInputError):
                    follower.read_source(item, path)
        waiting = follower.next_requirements()
        found += map(str, waiting)
    request = structs.replace(request, requirements=(*request.requirements, *found))
    request = follower.with_settings(request, keep_sources=True)
    return LocalProjects(request, follower.settings.indexes)


def check_source_constraints(asked: Request, expanded: Request, locked: Collection[str]) -> None:
    """Refuse a solution with an index's package where a constraint names a folder or git URL."""
    from_sources = {item.name for item in map(Requirement, expanded.requirements) if item.url}
    constraints = map(Requirement, overridden(follow_local_projects(asked).request).constraints)
    namesakes = {
        item.name: item
        for item in constraints
        if direct_of(item) and item.name in locked and item.name not in from_sources
    }
    if namesakes:
        shown = (shlex.quote(without_secrets(str(item))) for item in namesakes.values())
        raise BadInputError(
            "A package from the index requires these, which are members of your workspace or "
            f"have a source of their own: {', '.join(namesakes)}.",
            f"Add them to the requirements: {' '.join(shown)}",
        )


class DependencyFollower:
    """Reads the sources of one request, and hands out what they require by location."""

    def __init__(self, request: Request) -> None:
        self.settings = Declared()
        """The indexes, constraints, overrides and notes of the sources read so far."""
        self._given = set(request.requirements)
        self._overridden = {Requirement(text).name for text in request.overrides}
        self._urls: dict[tuple[str, str], str] = {}
        """By package and Python series. The first URL holds, so the user's own comes first."""
        self._pending: list[Requirement] = []
        self._handed_out = set(request.requirements)
        for item in map(Requirement, request.requirements):
            self._remember_url(item.name, item)

    @property
    def notes(self) -> list[str]:
        changed = (f"{start}: {name}." for start, name in self.settings.changed)
        return [*self.settings.notes, *changed]

    def read_source(self, item: Requirement, archive: Path | None = None) -> None:
        """Read the source that ``item`` names. ``archive`` has its files, unless it is a folder."""
        direct = direct_of(item)
        assert direct
        tree = _tree_of(direct, archive)
        texts = _TreeTexts(tree)
        document = read_pyproject(texts)
        stated = declared(texts, document, Script(texts.get("setup.py", "")))
        name = canonicalize_name(stated.name or item.name)
        self._remember_url(name, item)
        with at_key(name):
            sources = DependencySources(document, tree, editable=direct.editable)
            if str(item) in self._given and direct.kind == "folder":
                read_dependency_lists(document, self.settings)
                self._read_settings(name, document, sources)
            self._check_build_requirements(document, texts, sources)
            requires = list(filter(None, map(requirement_or_none, stated.requires or ())))
            extras = _with_included_extras(name, item, requires)
            for requirement in requires:
                if requirement.name != name:
                    self._follow(requirement, item, extras, sources)
        markers = " ".join(str(requirement.marker) for requirement in requires)
        known = {*(stated.extras or ()), *re.findall(r'extra == "([^"]+)"', markers)}
        if unknown := sorted(extras - known):
            self.settings.notes.append(
                f"{name} has no extra {', '.join(unknown)} that can be read without running its "
                "code, so nothing is installed for it. Name the packages that you need."
            )

    def next_requirements(self) -> list[Requirement]:
        """Return the requirements with a URL that are new since the last call."""
        found = []
        for requirement in self._pending:
            if requirement.name in self._overridden and not self._has_url(requirement.name):
                continue
            self._remember_url(requirement.name, requirement)
            pythons_by_url: dict[str, list[str]] = {}
            for python in applicable_pythons(requirement):
                if url := self._urls.get((requirement.name, python)):
                    pythons_by_url.setdefault(url, []).append(python)
            for url, pythons in pythons_by_url.items():
                located = Requirement(f"{requirement.name} @ {url}")
                located.extras, located.marker = requirement.extras, marker_for_pythons(pythons)
                if str(located) not in self._handed_out:
                    self._handed_out.add(str(located))
                    found.append(located)
        self._pending = []
        return found

    def with_settings(self, request: Request, *, keep_sources: bool = False) -> Request:
        """Return the request with the projects' constraints and overrides below its own.

        A constraint that names a source is left out unless asked for: uv would build it here.
        """
        own = Request.parse(
            constraints=self.settings.constraints, overrides=self.settings.overrides
        )
        taken = {Requirement(text).name for text in request.overrides}
        overrides = [text for text in own.overrides if Requirement(text).name not in taken]
        constraints = [
            text
            for text in dict.fromkeys([*request.constraints, *own.constraints])
            if keep_sources or not direct_of(Requirement(text))
        ]
        return structs.replace(
            request,
            constraints=tuple(constraints),
            overrides=(*overrides, *request.overrides),
        )

    def _follow(
        self,
        requirement: Requirement,
        parent: Requirement,
        extras: set[str],
        sources: DependencySources,
    ) -> None:
        parent_pythons = applicable_pythons(parent)
        for each in sources.locate(requirement, extras, self.settings):
            if _is_local(each) and not _is_local(parent):
                raise BadInputError(f"It requires a file of this machine, for {each.name}.")
            if pythons := [p for p in applicable_pythons(each) if p in parent_pythons]:
                each.marker = marker_for_pythons(pythons)
                self._pending.append(parse_requirement(str(each)))

    def _read_settings(
        self, name: str, document: dict[str, object], sources: DependencySources
    ) -> None:
        found = Declared()
        add_project_settings(document, sources, found)
        check_hardware(index.url for index in found.indexes)
        self.settings.indexes += found.indexes
        self.settings.changed += found.changed
        self.settings.constraints += sources.member_constraints()
        if not Path.cwd().is_relative_to(sources.workspace.root):
            if found.constraints or found.overrides:
                self.settings.notes.append(
                    f"As with uv, the constraints and overrides of {name} hold only when the "
                    "command is run in its folder."
                )
            return
        self.settings.constraints += found.constraints
        for override in map(parse_requirement, found.overrides):
            if override.url:
                self._pending.append(override)
            else:
                self.settings.overrides.append(str(override))
                self._overridden.add(override.name)

    def _check_build_requirements(
        self, document: dict[str, object], texts: Texts, sources: DependencySources
    ) -> None:
        for line in lines_of(table(document, "build-system").get("requires"), texts):
            requirement = requirement_or_none(line)
            if not requirement or is_part_of_framework(requirement.name):
                continue
            found = Declared()
            located = sources.locate(requirement, (), found)
            has_source = found.indexes or any(each.url for each in located)
            if has_source and requirement.name not in self._overridden:
                raise BadInputError(
                    f"It takes its build requirement {requirement.name} from a source of its own, "
                    "and envbuild takes build requirements only from the usual indexes.",
                    "Build the project's wheel yourself, and give its path. If the usual indexes "
                    f"have the same package, add --override {requirement.name}",
                )

    def _remember_url(self, name: str, item: Requirement) -> None:
        if item.url:
            for python in applicable_pythons(item):
                self._urls.setdefault((name, python), item.url)

    def _has_url(self, name: str) -> bool:
        return any(package == name for package, _ in self._urls)


def _with_included_extras(name: str, item: Requirement, requires: list[Requirement]) -> set[str]:
    """Return the extras asked for, and those that they include by requiring the project itself."""
    extras: set[str] = set()
    new = set(map(canonicalize_name, item.extras))
    while new:
        extras |= new
        own = (r for r in requires if r.name == name and applicable_pythons(r, extras))
        new = {canonicalize_name(extra) for r in own for extra in r.extras} - extras
    return extras


def _is_local(item: Requirement) -> bool:
    return (item.url or "").startswith(("file:", "git+file:"))


def _tree_of(direct: Direct, archive: Path | None) -> SourceTree:
    folder = urls.local_path(direct.location)
    if folder and direct.kind == "folder":
        return LocalTree(folder / (direct.subdirectory or ""))
    assert archive
    url = direct.location
    if direct.kind == "git":
        url = f"git+{url}@{direct.revision}" if direct.revision else f"git+{url}"
    texts = _archive_texts(archive, archive.stat().st_ctime_ns)
    return RemoteTree(url, texts, direct.subdirectory)


@lru_cache(maxsize=2)
def _archive_texts(archive: Path, changed_at: int) -> Texts:
    """Cached, since a large archive is slow to read, and one command asks several times."""
    return texts_in(archive, None)


class _TreeTexts(Mapping[str, str]):
    """A project's files by their path, each read only when it is asked for."""

    def __init__(self, tree: SourceTree) -> None:
        self._tree = tree

    def __getitem__(self, name: str) -> str:
        text = None
        if not (os.path.isabs(name) or name.startswith("..")):
            with suppress(BadInputError):
                text = self._tree.read_file(self._tree.folder / name)
        if text is None:
            raise KeyError(name)
        return text

    def __iter__(self) -> Iterator[str]:
        return (name for name in ("pyproject.toml", "setup.py", "setup.cfg") if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
