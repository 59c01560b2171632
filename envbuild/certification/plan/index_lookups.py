"""Check a build matrix against the package indexes, before it is planned."""

from contextlib import suppress

from msgspec import structs

from envbuild.certification.plan.axes import AXIS_HINT
from envbuild.certification.plan.build_matrix import LockedReleases, parse_build_matrix
from envbuild.compatibility.missing_builds import may_be_newer_than_matrix
from envbuild.compatibility.requested_frameworks import (
    find_owning_framework,
    find_requested_frameworks,
)
from envbuild.compatibility.requested_packages import (
    find_requested_packages,
    may_be_newer_package,
)
from envbuild.indexes.python_index import PackageIndexes
from envbuild.locking.download_locations import with_request_locations
from envbuild.model.request import Request
from envbuild.pipeline import Session
from envbuild.projects.documents import prefix_errors
from envbuild.projects.project_file import Project
from envbuild.util.errors import BadInputError, UnavailableError


def check_axes_against_indexes(project: Project, session: Session) -> None:
    """Raise ``BadInputError`` if ``[matrix]`` names a Python package that no index has."""
    matrix = session.matrix
    with prefix_errors(project.path):
        build_matrix = parse_build_matrix(project, matrix)
        first = next(build_matrix.iter_combinations(project.request))
        index = PackageIndexes(with_request_locations(session.indexes, first.request, matrix))
        conda_axes = build_matrix.find_conda_axes(project.request)
        for axis in build_matrix.axes:
            if not axis.is_package or axis.name in conda_axes:
                continue
            if find_owning_framework(axis.name, matrix) or matrix.package_named(axis.name):
                continue
            # Ignore an unreachable index here. A rerun may not need it, and otherwise locking
            # reports it.
            with suppress(UnavailableError):
                if not index.list_files(axis.name):
                    message = f"matrix.{axis.name}: no index has a package of that name."
                    raise BadInputError(message, AXIS_HINT)


def learn_releases(project: Project, session: Session, locked_releases: LockedReleases) -> None:
    """Add to ``session.matrix`` the releases of ``[matrix]`` and its locks that it lacks.

    This uses the network only if there is such a release.
    """
    matrix = session.matrix
    with prefix_errors(project.path):
        unknown_releases = {}
        locked_pins: dict[str, None] = {}
        for combination in parse_build_matrix(project, matrix).iter_combinations(project.request):
            for name, release in locked_releases(combination.name).items():
                locked_pins[f"{name}=={release}"] = None
            for requested in find_requested_frameworks(combination.request, matrix):
                if may_be_newer_than_matrix(requested):
                    unknown_releases[requested.framework.name] = requested.requirements
            for requirement in find_requested_packages(combination.request, matrix):
                if may_be_newer_package(requirement, matrix):
                    unknown_releases[requirement.name] = (requirement,)
        requirements = [str(item) for items in unknown_releases.values() for item in items]
        if requirements:
            request = structs.replace(project.request, requirements=tuple(requirements))
            session.learn_new_releases(request)
        for pin in locked_pins:
            session.learn_new_releases(Request.parse([pin]))
