"""Prepare a request that names source packages by git URL, archive URL or path."""

from typing import NamedTuple

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.requested_frameworks import (
    check_source_requirements,
    find_owning_framework,
)
from envbuild.indexes import urls
from envbuild.indexes.http import find_cached_download
from envbuild.locking.index_pins import apply_index_pins
from envbuild.locking.sdists.fetch_source import (
    FetchedSource,
    copy_local_source,
    display_location,
    fetch_source,
)
from envbuild.locking.sdists.source_dependencies import DependencyFollower, follow_local_projects
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.matrix.tables import Matrix
from envbuild.model.direct_requirement import (
    UNNAMED_PREFIX,
    DirectReference,
    parse_direct_reference,
)
from envbuild.model.request import Request
from envbuild.projects.markers import applicable_pythons
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.progress import Progress

_MAX_SOURCE_PACKAGES = 100


class StubbedRequest(NamedTuple):
    """A request in which each source package is replaced by a wheel with only its metadata."""

    request: Request
    notes: tuple[str, ...]


class LocalSource(NamedTuple):
    """A local folder or archive, and the requirement that names it."""

    requirement: Requirement
    fetched: FetchedSource


def replace_sources_with_stubs(
    request: Request, resolver: DependencyResolver, progress: Progress
) -> StubbedRequest:
    """Fetch the request's git, archive and folder packages, and replace each with a stub wheel.

    A stub wheel has only the package's metadata, so a solver can read it without running a build.
    Source packages that these packages depend on are handled in the same way.
    """
    matrix = resolver.matrix
    follower = DependencyFollower(request, matrix)
    pending = [Requirement(text) for text in request.requirements]
    requirements = []
    overrides = [
        text for text in request.overrides if not parse_direct_reference(Requirement(text))
    ]
    notes: list[str] = []
    visited = set()
    while pending:
        for requirement in pending:
            direct = parse_direct_reference(requirement)
            if direct is None:
                requirements.append(str(requirement))
                continue
            key = (direct, str(requirement.marker), frozenset(requirement.extras))
            if key in visited or not applicable_pythons(requirement, matrix=matrix):
                continue
            visited.add(key)
            _check_source_count(len(visited))

            progress.step(f"Reading {display_location(direct)}")
            fetched = _fetch_with_override_hint(requirement, direct, request, resolver)
            source = fetched.package
            check_source_requirements(
                source.description.requirements, requirement.extras, request, matrix
            )
            stub = _make_stub_requirement(requirement, fetched, resolver)
            requirements.append(stub)
            if source.description.version is None:
                # The version is known only after a build, so override the version ranges that other
                # packages require of this package.
                overrides.append(stub)
            notes += fetched.notes
            follower.read_project(requirement, find_cached_download(source.file, source.sha256))
        pending = follower.take_new_requirements()
    if visited:
        progress.step("Locking packages")

    stubbed = structs.replace(
        request, requirements=tuple(dict.fromkeys(requirements)), overrides=tuple(overrides)
    )
    stubbed = follower.apply_project_settings(stubbed)
    stubbed = apply_index_pins(stubbed, resolver.index, follower.settings.indexes, matrix)
    return StubbedRequest(stubbed, tuple(dict.fromkeys([*notes, *follower.notes])))


def read_local_sources(request: Request, matrix: Matrix) -> list[LocalSource]:
    """Copy to the cache the local folders and archives that a request names or depends on."""
    local_sources = []
    visited = set()
    for text in follow_local_projects(request, matrix).request.requirements:
        requirement = Requirement(text)
        direct = parse_direct_reference(requirement)
        if direct is None or direct.kind == "git":
            continue
        path = urls.local_path(direct.location)
        key = (direct, frozenset(requirement.extras))
        if path is None or key in visited or not applicable_pythons(requirement, matrix=matrix):
            continue
        visited.add(key)
        _check_source_count(len(visited))
        fetched = copy_local_source(requirement, direct, path, request.include, matrix)
        local_sources.append(LocalSource(requirement, fetched))
    return local_sources


def _check_source_count(count: int) -> None:
    if count > _MAX_SOURCE_PACKAGES:
        raise BadInputError(
            f"There are more source packages than the limit, {_MAX_SOURCE_PACKAGES}."
        )


def _fetch_with_override_hint(
    requirement: Requirement,
    direct: DirectReference,
    request: Request,
    resolver: DependencyResolver,
) -> FetchedSource:
    try:
        return fetch_source(
            requirement, direct, request.include, resolver.index.http, resolver.matrix
        )
    except UnavailableError as error:
        hint = error.hint
        if not requirement.name.startswith(UNNAMED_PREFIX):
            override = f"--override '{requirement.name} @ ./FOLDER'"
            hint = f"{hint or ''} To use a local copy instead: {override}".strip()
        raise UnavailableError(error.message, hint) from error


def _make_stub_requirement(
    requirement: Requirement, fetched: FetchedSource, resolver: DependencyResolver
) -> str:
    """Return a copy of the requirement whose URL is the package's metadata-only stub wheel."""
    if find_owning_framework(fetched.name, resolver.matrix):
        raise BadInputError(
            f"{fetched.name} cannot be built from source, since the matrix must know its build.",
            "Name its version instead.",
        )
    stub = Requirement(str(requirement))
    stub.name = fetched.name
    stub.url = resolver.create_stub(fetched.name, fetched.package).url
    return str(stub)
