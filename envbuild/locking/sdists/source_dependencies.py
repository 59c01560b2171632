"""Find the dependencies of a source package that do not come from the usual indexes.

A project can say that a dependency comes from a folder, git, a URL or one named index, as with
``tool.uv.sources``. The solver never sees this, because it gets only a stub wheel that lists the
dependencies without their locations. So each such dependency must be added to the request.
Otherwise the solver would take a package of the same name from the default index.
"""

import os
import shlex
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.compatibility.overrides import apply_overrides
from envbuild.indexes import urls
from envbuild.matrix.tables import Matrix
from envbuild.model.direct_requirement import DirectReference, parse_direct_reference
from envbuild.model.request import Request
from envbuild.model.requirement import parse_requirement
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import prefix_errors
from envbuild.projects.markers import applicable_pythons, marker_for_pythons, try_parse_requirement
from envbuild.projects.metadata.requirement_lists import extras_in_markers
from envbuild.projects.metadata.source_files import SourceFiles, read_archive_files
from envbuild.projects.metadata.source_metadata import (
    read_build_system,
    read_pyproject,
    read_source_metadata,
)
from envbuild.projects.pyproject.dependency_lists import read_dependency_lists
from envbuild.projects.pyproject.dependency_sources import DependencySources
from envbuild.projects.pyproject.named_indexes import (
    ProjectIndex,
    is_part_of_framework,
    refuse_non_nvidia_indexes,
)
from envbuild.projects.pyproject.reader import add_project_settings
from envbuild.projects.pyproject.source_tree import (
    LazySourceFiles,
    LocalTree,
    RemoteTree,
    SourceTree,
)
from envbuild.util.errors import BadInputError
from envbuild.util.secret_files import strip_url_secrets


class LocalProjects(NamedTuple):
    """A request with the settings and dependencies of its local projects added."""

    request: Request
    """The request, plus the path and URL dependencies of its local projects, at any depth."""
    indexes: list[ProjectIndex]


def follow_local_projects(request: Request, matrix: Matrix) -> LocalProjects:
    """Read the local projects that a request names, such as ``-e .``, and extend the request.

    Add their constraints and overrides, and each dependency that they give by path or URL. Also
    return the indexes that they define. Local projects that they depend on are read too. The
    network is not used.
    """
    request = apply_overrides(request, matrix)
    follower = DependencyFollower(request, matrix)
    requirements = list(request.requirements)
    pending = [Requirement(text) for text in request.requirements]
    while pending:
        for requirement in pending:
            direct = parse_direct_reference(requirement)
            if direct is None or direct.kind == "git":
                continue
            path = urls.local_path(direct.location)
            if path and os.path.exists(path) and applicable_pythons(requirement, matrix=matrix):
                # Locking runs into the same error, and reports it with more context.
                with suppress(BadInputError):
                    follower.read_project(requirement, path)
        pending = follower.take_new_requirements()
        requirements += [str(requirement) for requirement in pending]
    request = structs.replace(request, requirements=tuple(requirements))
    request = follower.apply_project_settings(request, keep_source_constraints=True)
    return LocalProjects(request, follower.settings.indexes)


def check_source_constraints(
    original: Request, stubbed: Request, locked_packages: Collection[str], matrix: Matrix
) -> None:
    """Raise ``BadInputError`` if a package was locked from an index but must come from source.

    A constraint can say that a package comes from a folder or from git, as for the members of a uv
    workspace. ``stubbed`` is the ``original`` request with its source packages replaced by stub
    wheels.
    """
    given_by_url = {item.name for item in map(Requirement, stubbed.requirements) if item.url}
    with_projects = apply_overrides(follow_local_projects(original, matrix).request, matrix)
    violated = {}
    for constraint in map(Requirement, with_projects.constraints):
        is_from_index = constraint.name in locked_packages and constraint.name not in given_by_url
        if is_from_index and parse_direct_reference(constraint):
            violated[constraint.name] = shlex.quote(strip_url_secrets(str(constraint)))
    if violated:
        raise BadInputError(
            "A package from the index requires these, which are members of your workspace or "
            f"have a source of their own: {', '.join(violated)}.",
            f"Add them to the requirements: {' '.join(violated.values())}",
        )


class DependencyFollower:
    """Reads the source packages of one request, and collects their dependencies that have a URL."""

    def __init__(self, request: Request, matrix: Matrix) -> None:
        self.settings = DeclaredDependencies()
        """The indexes, constraints, overrides and notes of the projects that were read."""
        self._matrix = matrix
        self._has_other_tools_lock = bool(request.pins)
        self._user_requirements = set(request.requirements)
        self._overridden_packages = {Requirement(text).name for text in request.overrides}
        # The URL of each package, by name and then by Python series. The first URL recorded is
        # kept, so the user's URLs are recorded first.
        self._urls: dict[str, dict[str, str]] = {}
        self._pending: list[Requirement] = []
        self._known_requirements = set(request.requirements)
        for requirement in map(Requirement, request.requirements):
            self._record_url(requirement.name, requirement)

    @property
    def notes(self) -> list[str]:
        """The warnings for the lock about the projects that were read."""
        if self._has_other_tools_lock:
            # The lock's manifest was read with it, and the user has been told about its entries.
            return list(self.settings.notes)
        changes = [f"{description}: {name}." for description, name in self.settings.changed]
        return [*self.settings.notes, *changes]

    def read_project(self, requirement: Requirement, archive: Path | None) -> None:
        """Read a requirement's source package, and record where its dependencies come from.

        ``take_new_requirements`` then returns the dependencies that have a path or URL. ``archive``
        is the path of the package's archive on this machine, and is ignored for a folder.
        """
        direct = parse_direct_reference(requirement)
        assert direct
        tree = _open_source_tree(direct, archive)
        files = LazySourceFiles(tree)
        pyproject = read_pyproject(files)
        metadata = read_source_metadata(files, self._matrix)
        name = canonicalize_name(metadata.name or requirement.name)
        self._record_url(name, requirement)
        with prefix_errors(name):
            locations = DependencySources(
                pyproject, tree, editable=direct.editable, matrix=self._matrix
            )
            if str(requirement) in self._user_requirements and direct.kind == "folder":
                read_dependency_lists(pyproject, self.settings)
                self._read_project_settings(name, pyproject, locations)
            self._check_build_requirements(files, locations)
            dependencies = list(
                filter(None, map(try_parse_requirement, metadata.requirements or ()))
            )
            extras = self._expand_extras(name, requirement.extras, dependencies)
            for dependency in dependencies:
                if dependency.name != name:
                    self._follow_dependency(dependency, requirement, extras, locations)
        unknown_extras = extras - set(metadata.extras or ()) - extras_in_markers(dependencies)
        if unknown_extras:
            self.settings.notes.append(
                f"{name} has no extra {', '.join(sorted(unknown_extras))} that can be read without "
                "running its code, so nothing is installed for it. Name the packages that you need."
            )

    def take_new_requirements(self) -> list[Requirement]:
        """Return the requirements with a URL that were found since the last call."""
        new_requirements = []
        for dependency in self._pending:
            name = dependency.name
            if name in self._overridden_packages and name not in self._urls:
                continue
            self._record_url(name, dependency)
            url_by_python = self._urls.get(name, {})
            pythons_by_url: dict[str, list[str]] = {}
            for python in applicable_pythons(dependency, matrix=self._matrix):
                if python in url_by_python:
                    pythons_by_url.setdefault(url_by_python[python], []).append(python)
            for url, pythons in pythons_by_url.items():
                requirement = Requirement(f"{name} @ {url}")
                requirement.extras = dependency.extras
                requirement.marker = marker_for_pythons(pythons, self._matrix)
                if str(requirement) not in self._known_requirements:
                    self._known_requirements.add(str(requirement))
                    new_requirements.append(requirement)
        self._pending = []
        return new_requirements

    def apply_project_settings(
        self, request: Request, *, keep_source_constraints: bool = False
    ) -> Request:
        """Return the request with the projects' constraints and overrides added.

        If the request and a project override the same package, the request wins. Constraints that
        name a source package are removed unless ``keep_source_constraints`` is true, since uv would
        build that package.
        """
        from_projects = Request.parse(
            constraints=self.settings.constraints, overrides=self.settings.overrides
        )
        overridden_by_user = {Requirement(text).name for text in request.overrides}
        overrides = [
            t for t in from_projects.overrides if Requirement(t).name not in overridden_by_user
        ]
        constraints = list(dict.fromkeys([*request.constraints, *from_projects.constraints]))
        if not keep_source_constraints:
            constraints = [
                text for text in constraints if not parse_direct_reference(Requirement(text))
            ]
        return structs.replace(
            request, constraints=tuple(constraints), overrides=(*overrides, *request.overrides)
        )

    def _follow_dependency(
        self,
        dependency: Requirement,
        parent: Requirement,
        extras: set[str],
        locations: DependencySources,
    ) -> None:
        parent_pythons = applicable_pythons(parent, matrix=self._matrix)
        for located in locations.apply_source(dependency, extras, self.settings):
            if _is_local(located) and not _is_local(parent):
                raise BadInputError(f"It requires a file of this machine, for {located.name}.")
            pythons = [
                python
                for python in applicable_pythons(located, matrix=self._matrix)
                if python in parent_pythons
            ]
            if pythons:
                located.marker = marker_for_pythons(pythons, self._matrix)
                self._pending.append(parse_requirement(str(located)))

    def _read_project_settings(
        self, name: str, pyproject: dict[str, Any], locations: DependencySources
    ) -> None:
        """Add the indexes, constraints and overrides of a folder that the user named."""
        project = DeclaredDependencies()
        add_project_settings(pyproject, locations, project)
        refuse_non_nvidia_indexes(index.url for index in project.indexes)
        self.settings.indexes += project.indexes
        self.settings.changed += project.changed
        self.settings.constraints += locations.member_constraints()
        if not Path.cwd().is_relative_to(locations.workspace.root):
            if project.constraints or project.overrides:
                self.settings.notes.append(
                    f"As with uv, the constraints and overrides of {name} hold only when the "
                    "command is run in its folder."
                )
            return
        self.settings.constraints += project.constraints
        for text in project.overrides:
            override = parse_requirement(text)
            if override.url:
                self._pending.append(override)
            else:
                self.settings.overrides.append(str(override))
                self._overridden_packages.add(override.name)

    def _check_build_requirements(self, files: SourceFiles, locations: DependencySources) -> None:
        """Raise ``BadInputError`` if a build requirement must come from a URL or a named index.

        envbuild takes build requirements only from the usual indexes.
        """
        for line in read_build_system(files).requirements:
            requirement = try_parse_requirement(line)
            if not requirement or is_part_of_framework(requirement.name, self._matrix):
                continue
            settings = DeclaredDependencies()
            located = locations.apply_source(requirement, (), settings)
            has_own_location = settings.indexes or any(each.url for each in located)
            if has_own_location and requirement.name not in self._overridden_packages:
                raise BadInputError(
                    f"It takes its build requirement {requirement.name} from a source of its own, "
                    "and envbuild takes build requirements only from the usual indexes.",
                    "Build the project's wheel yourself, and give its path. If the usual indexes "
                    f"have the same package, add --override {requirement.name}",
                )

    def _expand_extras(
        self, name: str, requested_extras: set[str], dependencies: list[Requirement]
    ) -> set[str]:
        """Return the requested extras, plus the extras of the same package that they include.

        For example, with ``all = ["app[docs,tests]"]``, the extra ``all`` adds ``docs`` and
        ``tests``.
        """
        extras: set[str] = set()
        new_extras: set[str] = {canonicalize_name(extra) for extra in requested_extras}
        while new_extras:
            extras |= new_extras
            for dependency in dependencies:
                if dependency.name == name and applicable_pythons(
                    dependency, extras, matrix=self._matrix
                ):
                    new_extras.update(canonicalize_name(extra) for extra in dependency.extras)
            new_extras -= extras
        return extras

    def _record_url(self, name: str, requirement: Requirement) -> None:
        if requirement.url:
            for python in applicable_pythons(requirement, matrix=self._matrix):
                self._urls.setdefault(name, {}).setdefault(python, requirement.url)


def _is_local(requirement: Requirement) -> bool:
    return (requirement.url or "").startswith(("file:", "git+file:"))


def _open_source_tree(direct: DirectReference, archive: Path | None) -> SourceTree:
    folder = urls.local_path(direct.location)
    if folder and direct.kind == "folder":
        return LocalTree(folder / (direct.subdirectory or ""))
    assert archive
    url = direct.location
    if direct.kind == "git":
        url = f"git+{url}@{direct.revision}" if direct.revision else f"git+{url}"
    files = _read_archive_cached(archive, archive.stat().st_ctime_ns)
    return RemoteTree(url, files, direct.subdirectory)


@lru_cache(maxsize=2)
def _read_archive_cached(archive: Path, changed_at_ns: int) -> SourceFiles:
    """Read an archive's files, and cache the result.

    ``changed_at_ns`` is only part of the cache key, so that a changed archive is read again.
    """
    return read_archive_files(archive)
