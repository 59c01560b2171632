"""List every stack that satisfies a query, best first."""

import datetime
import heapq
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import islice, product
from typing import NamedTuple

from envbuild.compatibility.cuda_providers import CudaProvider, choose_cuda_provider
from envbuild.compatibility.locked_builds import LockedBuilds, find_locked_builds
from envbuild.compatibility.requested_frameworks import RequestedFramework
from envbuild.compatibility.rules import judge_stack
from envbuild.compatibility.stack_query import StackQuery
from envbuild.compatibility.toolkit import rank_toolkits
from envbuild.matrix.schema import Build
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import (
    allows_python_series,
    is_in_range,
    is_in_series,
    parse_version,
    version_series,
)
from envbuild.model.request import Request
from envbuild.model.stack import Stack, StackPart
from envbuild.model.verdict import FITS, Verdict
from envbuild.nvidia.forward_compatibility import choose_compat_driver, with_compat_driver

MAX_CANDIDATES = 5000
"""The most stacks that a search looks at.

A request for several frameworks without versions has too many combinations to try them all.
"""

# For a request without a framework, older Pythons are offered only if the request allows no newer
# one. Otherwise, a package that has only old wheels could select an obsolete Python.
_OLDEST_DEFAULT_PYTHON = "3.8"


class Candidate(NamedTuple):
    """A possible stack, with a list of Python versions in place of a single one.

    The Python is chosen later, during locking, because it depends on the user's other packages.
    """

    parts: tuple[StackPart, ...]
    pythons: tuple[str, ...]
    """The possible Python series, best first."""
    cuda: str | None = None
    provider: CudaProvider = CudaProvider()
    verdict: Verdict = FITS
    compat: str | None = None
    """The CUDA series of the forward-compatibility driver that the image needs, if any."""
    links_driver: bool = False
    """Whether a package that is not a framework needs ``libcuda`` in order to load."""

    @property
    def cudnn(self) -> str | None:
        """The version of cuDNN, if the stack has one."""
        return self.provider.cudnn

    @property
    def needs_base(self) -> bool:
        """Whether the user's base image must provide CUDA or the framework."""
        return self.provider.origin == "base"

    @property
    def released(self) -> datetime.date:
        """The release date of the newest framework build in the stack."""
        return max((part.build.released for part in self.parts), default=datetime.date.min)

    @property
    def from_vendor(self) -> bool:
        """Whether a framework build in the stack is only on a vendor's index, such as PyTorch's."""
        return any(part.build.index == "vendor" for part in self.parts)

    def stack(self, python: str | None = None) -> Stack:
        """Return this candidate as a ``Stack`` with ``python``, by default its best Python."""
        frameworks = {part.framework.name: part.build.version for part in self.parts}
        # The fourth number of a cuDNN version is only a build number.
        cudnn = self.cudnn and ".".join(self.cudnn.split(".")[:3])
        return Stack(frameworks, python or self.pythons[0], self.cuda, cudnn)

    def python_warnings(self, python: str) -> list[str]:
        """Return a warning for each build that only partly supports the Python series ``python``.

        Such a build installs on that Python, but cannot compile models on it.
        """
        return [
            f"{part.framework.name} {part.build.version} installs on Python {python}, but "
            f"compiles models only up to Python {part.build.python_preferred}."
            for part in self.parts
            if _is_above_preferred_python(part, python)
        ]


class _AllowedBuild(NamedTuple):
    """A framework build that the request allows, and the Python series that it may run on."""

    part: StackPart
    pythons: list[str]


def find_candidates(query: StackQuery) -> Iterator[Candidate]:
    """Return the stacks that satisfy the request and fit every machine, best first.

    The result is a lazy iterator, so taking only the first stack is fast.
    """
    request, matrix = query.request, query.matrix
    pythons = _list_pythons(request, bool(query.frameworks), matrix)
    if not query.frameworks:
        return iter(_list_candidates_without_framework(query, pythons) if pythons else [])

    builds_by_framework = [
        _list_allowed_builds(requested, pythons, request.as_of, query.vendor, matrix)
        for requested in query.frameworks
    ]
    if not all(builds_by_framework):
        return iter(())

    if request.cuda:
        # Do not limit the series to those that the builds were compiled for. A build may also run
        # on the requested series by minor-version compatibility.
        cuda_series = [cuda for cuda in matrix.toolkits if is_in_series(cuda, request.cuda)]
    else:
        cuda_series = list(matrix.toolkits)
        for builds in builds_by_framework:
            ranges = {allowed.part.build.cuda for allowed in builds}
            cuda_series = [
                cuda for cuda in cuda_series if any(is_in_range(cuda, bounds) for bounds in ranges)
            ]
    streams = [_find_candidates_for_cuda(cuda, builds_by_framework, query) for cuda in cuda_series]
    if len(streams) == 1:
        return streams[0]
    return heapq.merge(
        *streams,
        key=partial(_preference_key, locked=find_locked_builds(request.pins)),
        reverse=True,
    )


def find_best_candidate(query: StackQuery) -> Candidate | None:
    """Return the best stack that fits, or None if none does."""
    return next(find_candidates(query), None)


def find_top_candidates(query: StackQuery) -> Iterator[Candidate]:
    """Return the best ``MAX_CANDIDATES`` stacks that fit."""
    return islice(find_candidates(query), MAX_CANDIDATES)


def _list_candidates_without_framework(
    query: StackQuery, pythons: tuple[str, ...]
) -> list[Candidate]:
    if query.toolkit is None:
        return [Candidate((), pythons)]
    request = query.with_options(devel=query.toolkit == "devel").request
    return [
        Candidate((), pythons, *choice)
        for choice in rank_toolkits(request, query.machines, query.matrix)
    ]


def _preference_key(candidate: Candidate, locked: LockedBuilds) -> tuple[object, ...]:
    """Return the key that ranks candidates. Higher is better, and earlier items matter more."""
    return (
        not candidate.needs_base,
        [parse_version(part.build.version) for part in candidate.parts],
        not candidate.verdict.ptx_warnings,
        not candidate.verdict.fault_warnings,
        locked.has_builds(candidate.parts, candidate.cuda),
        not candidate.verdict.driver_warnings,
        not candidate.from_vendor,
        candidate.cuda in locked.cuda_series,
        parse_version(candidate.cuda or "0"),
    )


@cache
def _list_pythons(request: Request, has_framework: bool, matrix: Matrix) -> tuple[str, ...]:
    """Return the Python series that the request allows, newest first.

    Without a framework, series older than 3.8 are left out, unless the request allows no others.
    """
    pythons = []
    for python, row in reversed(matrix.python_rows.items()):
        if not is_in_series(python, request.python):
            continue
        if request.requires_python and not allows_python_series(request.requires_python, python):
            continue
        if request.as_of and row.released > request.as_of:
            continue
        pythons.append(python)
    if has_framework:
        return tuple(pythons)
    oldest = parse_version(_OLDEST_DEFAULT_PYTHON)
    modern = [python for python in pythons if parse_version(python) >= oldest]
    return tuple(modern or pythons)


@cache
def _list_allowed_builds(
    requested: RequestedFramework,
    pythons: tuple[str, ...],
    as_of: datetime.date | None,
    vendor: bool,
    matrix: Matrix,
) -> list[_AllowedBuild]:
    """Return the builds of one framework that the request allows, newest first.

    A build must support one of ``pythons``, and must not be newer than the date ``as_of``. Builds
    that are only on a vendor's index, such as PyTorch's, are included only if ``vendor`` is true.
    """
    allowed = []
    for build in _list_matching_builds(requested.without_caps(), matrix):
        if build.index == "vendor" and not vendor:
            continue
        if as_of and build.released > as_of:
            continue
        build_pythons = requested.allowed_pythons(build, pythons)
        if build_pythons:
            allowed.append(_AllowedBuild(StackPart(requested.framework, build), build_pythons))
    return allowed


@cache
def _list_matching_builds(requested: RequestedFramework, matrix: Matrix) -> list[Build]:
    """Return the builds that meet the user's requirements on one framework, newest first.

    A build counts if it meets them on at least one Python version. The result is cached because
    ``envbuild certify`` often resolves the same requirements many times, with different options
    such as the Python version.
    """
    builds = [
        build
        for build in requested.framework.builds
        if requested.allowed_pythons(build, matrix.pythons)
    ]
    return sorted(builds, key=lambda build: parse_version(build.version), reverse=True)


def _find_candidates_for_cuda(
    cuda: str, builds_by_framework: Sequence[Sequence[_AllowedBuild]], query: StackQuery
) -> Iterator[Candidate]:
    """Yield the candidates for one CUDA series, newest releases first."""
    request, matrix = query.request, query.matrix
    compat = choose_compat_driver(cuda, query.machines, matrix) if request.cuda_compat else None
    machines = with_compat_driver(query.machines, compat)

    fitting_by_framework = []
    for builds in builds_by_framework:
        fitting = [
            allowed
            for allowed in _select_builds_for_cuda(builds, cuda, request, matrix)
            if not judge_stack([allowed.part], cuda, None, machines, matrix).problems
        ]
        fitting_by_framework.append(fitting)

    for combination in product(*fitting_by_framework):
        pythons = list(combination[0].pythons)
        for allowed in combination[1:]:
            pythons = [python for python in pythons if python in allowed.pythons]
        if not pythons:
            continue
        parts = tuple(allowed.part for allowed in combination)
        provider = choose_cuda_provider(parts, cuda, request, machines, matrix)
        if provider is None:
            continue
        # The sort is stable, so this only moves the partly supported Pythons to the end.
        pythons.sort(key=lambda python: any(_is_above_preferred_python(p, python) for p in parts))
        verdict = judge_stack(parts, cuda, provider.cudnn, machines, matrix)
        yield Candidate(parts, tuple(pythons), cuda, provider, verdict, compat)


def _select_builds_for_cuda(
    builds: Sequence[_AllowedBuild], cuda: str, request: Request, matrix: Matrix
) -> list[_AllowedBuild]:
    """Return the builds that can use this CUDA series. All ``builds`` are of one framework."""
    release_month = matrix.toolkits[cuda].released
    if request.as_of and release_month and release_month > f"{request.as_of:%Y-%m}":
        # This CUDA series was released after the --as-of date. Allow only the builds that were
        # compiled with it, since those are already known to have existed on that date.
        return [allowed for allowed in builds if allowed.part.build.cuda[0] == cuda]
    in_range = [allowed for allowed in builds if is_in_range(cuda, allowed.part.build.cuda)]
    if in_range or version_series(request.cuda or "") != cuda:
        return in_range
    # Rely on minor-version compatibility only if the user asked for exactly this series.
    return [allowed for allowed in builds if allowed.part.runs_on_other_minor(cuda)]


def _is_above_preferred_python(part: StackPart, python: str) -> bool:
    preferred = part.build.python_preferred
    return preferred is not None and parse_version(python) > parse_version(preferred)
