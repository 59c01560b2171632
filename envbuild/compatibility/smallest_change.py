"""When no stack fits, find the smallest changes to the request that would make a stack fit."""

import datetime
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct, structs
from packaging.requirements import Requirement

from envbuild.compatibility.candidates import Candidate, find_top_candidates
from envbuild.compatibility.missing_builds import find_best_build
from envbuild.compatibility.overrides import unify_framework_name
from envbuild.compatibility.requested_frameworks import (
    RequestedFramework,
    companion_releases,
    first_named_version,
)
from envbuild.compatibility.stack_query import StackQuery, build_stack_query
from envbuild.matrix.schema import Build
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import (
    allows_python_series,
    is_in_series,
    parse_version,
    version_series,
)
from envbuild.model.request import Request
from envbuild.model.requirement import parse_requirement
from envbuild.model.target import Machine


class RequestChange(Struct, frozen=True):
    """A change to a request, as values for flags such as ``--override`` and ``--python``."""

    overrides: tuple[str, ...] = ()
    python: str | None = None
    cuda: str | None = None
    cudnn: str | None = None
    as_of: str | None = None

    def followed_by(self, later: "RequestChange", matrix: Matrix) -> "RequestChange":
        """Merge this change with a later one. Where both set the same thing, ``later`` wins."""
        overrides = {}
        for text in (*self.overrides, *later.overrides):
            overrides[unify_framework_name(parse_requirement(text).name, matrix)] = text
        fields = {name: value for name, value in structs.asdict(later).items() if value}
        fields["overrides"] = tuple(overrides.values())
        return structs.replace(self, **fields)


class _ChangeCost(NamedTuple):
    """A sort key for how disruptive a change is. Lower is better.

    The fields are compared in order. The kind of change most likely to break old code comes first.
    """

    frameworks_moved: int
    changes_python: bool
    releases_skipped: int
    days_after_as_of: int
    other_overrides: int
    cuda_options: int


def list_smallest_changes(
    request: Request, machines: Sequence[Machine], *, vendor: bool, matrix: Matrix
) -> Iterator[RequestChange]:
    """Return the changes to the request that would make a stack fit, smallest first."""
    query = build_stack_query(request, tuple(machines), vendor=vendor, matrix=matrix)
    intended = [_find_intended_release(requested, matrix) for requested in query.frameworks]

    # Search with all the frameworks unpinned, then with one unpinned at a time, then with none. The
    # first search stops at MAX_CANDIDATES, so it can miss a stack that keeps some pins.
    pinned = query.frameworks
    unpinned = tuple(RequestedFramework(requested.framework) for requested in pinned)
    searches = [unpinned]
    for position, requested in enumerate(unpinned):
        searches.append((*pinned[:position], requested, *pinned[position + 1 :]))
    searches.append(pinned)

    without_options = query._replace(request=Request(cuda_compat=request.cuda_compat))
    costed = []
    for frameworks in dict.fromkeys(searches):
        for candidate in find_top_candidates(without_options._replace(frameworks=frameworks)):
            if request.base or not candidate.needs_base:
                costed.append(_derive_change(candidate, query, intended))
    costed.sort(key=lambda cost_and_change: cost_and_change[0])
    return iter(dict.fromkeys(change for _, change in costed))


def _find_intended_release(requested: RequestedFramework, matrix: Matrix) -> str | None:
    """Return the framework release that the request would get if the GPU were ignored.

    The size of a suggested change is measured from this release. If no known build satisfies the
    user's requirements, return the first version that those requirements mention.
    """
    best = find_best_build(requested.without_caps(), matrix)
    if best:
        return best.parts[0].build.version
    version = first_named_version(requested.own_requirements)
    return version.public if version else None


def _derive_change(
    candidate: Candidate, query: StackQuery, intended_releases: Sequence[str | None]
) -> tuple[_ChangeCost, RequestChange]:
    """Work out how the request must change to allow ``candidate``, and how disruptive that is.

    ``intended_releases`` has, for each framework, the release that the user's requirements would
    get if the GPU were ignored. A change costs more the further it moves from those releases.
    """
    request = query.request
    allowed_pythons = [python for python in candidate.pythons if _allows_python(request, python)]
    python = allowed_pythons[0] if allowed_pythons else _find_nearest_python(candidate, request)

    framework_pins = []
    companion_pins = []
    caps = []
    releases_skipped = 0
    for requested, intended, (framework, build) in zip(
        query.frameworks, intended_releases, candidate.parts, strict=True
    ):
        if _is_pinned_to_build(requested, build, python):
            for name, releases in build.companions.items():
                if not companion_releases(build, name, requested.requirements):
                    companion_pins.append(f"{name}=={releases[0]}")
        elif not requested.without_caps().allowed_pythons(build, [python]):
            framework_pins.append(f"{framework.name}=={build.version}")
            releases_skipped += _count_releases_between(framework.builds, intended, build.version)
        caps += [cap for cap in build.caps if requested.find_cap_conflict([cap], python)]

    cuda_options = {}
    for option, version in (("cuda", candidate.cuda), ("cudnn", candidate.cudnn)):
        if version and not is_in_series(version, getattr(request, option)):
            cuda_options[option] = version_series(version)

    as_of: datetime.date | None = None
    days_after_as_of = 0
    available_since = max(candidate.released, query.matrix.python_rows[python].released)
    if request.as_of and available_since > request.as_of:
        as_of = available_since
        days_after_as_of = (available_since - request.as_of).days

    cost = _ChangeCost(
        frameworks_moved=len(framework_pins),
        changes_python=not allowed_pythons,
        releases_skipped=releases_skipped,
        days_after_as_of=days_after_as_of,
        other_overrides=len(caps) + len(companion_pins),
        cuda_options=len(cuda_options),
    )
    change = RequestChange(
        overrides=(*framework_pins, *companion_pins, *dict.fromkeys(caps)),
        python=None if allowed_pythons else python,
        as_of=str(as_of) if as_of else None,
        **cuda_options,
    )
    return cost, change


def _is_pinned_to_build(requested: RequestedFramework, build: Build, python: str) -> bool:
    """Return whether the user pinned the framework with ``==`` to a version that matches ``build``.

    If so, the pin can stay, and only companions such as torchvision may need other versions. The
    result is False if the build lacks a requested companion.
    """
    own = requested.own_requirements
    if not any(clause.operator == "==" for requirement in own for clause in requirement.specifier):
        return False
    names = {requirement.name for requirement in requested.requirements}
    requested_companions = names & requested.framework.companions
    if not requested_companions <= build.companions.keys():
        return False
    return bool(RequestedFramework(requested.framework, own).allowed_pythons(build, [python]))


def _allows_python(request: Request, python: str) -> bool:
    if request.requires_python and not allows_python_series(request.requires_python, python):
        return False
    return is_in_series(python, request.python)


def _find_nearest_python(candidate: Candidate, request: Request) -> str:
    """Return the candidate's Python series that is nearest to the requested Python version."""
    if request.python:
        requested = parse_version(request.python)
    else:
        python_range = Requirement(f"python{request.requires_python or ''}")
        requested = first_named_version([python_range]) or parse_version("3")

    def distance_from_request(python: str) -> tuple[bool, int]:
        version = parse_version(python)
        return version.major != requested.major, abs(version.minor - requested.minor)

    return min(candidate.pythons, key=distance_from_request)


def _count_releases_between(builds: Sequence[Build], start: str | None, end: str) -> int:
    """Return the number of known releases from ``start`` (excluded) to ``end`` (included)."""
    if start is None:
        return 0
    low, high = sorted([parse_version(start), parse_version(end)])
    versions = {parse_version(build.version) for build in builds} - {parse_version(start)}
    return sum(low <= version <= high for version in versions)
