"""Move the frameworks to another CUDA series, for a package that does not run with the first.

For example, bitsandbytes 0.39 has a library for each series up to 12.1, and loads the one for
torch's. If the user pins it and not torch, torch must give way.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice

from msgspec import structs

from envbuild.compatibility.package_rules import judge_release
from envbuild.compatibility.resolver import IncompatibleError, list_candidates
from envbuild.locking.gpu_packages.cuda_variants import SolveForCuda
from envbuild.locking.gpu_packages.refusal import UnfitPackageError, UnfitRelease
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ConflictError, IndexUnreachableError
from envbuild.locking.stack_search.search_state import SolvedWheels
from envbuild.locking.wheel_scan.wheel_fit import judge_scan
from envbuild.matrix.tables import Matrix
from envbuild.model.request import Request
from envbuild.model.target import Target

# Each series that is tried is a full search for a stack.
_MAX_SERIES = 4


def solve_with_suitable_cuda(
    request: Request,
    cuda: str | None,
    solve: SolveForCuda,
    target: Target,
    resolver: DependencyResolver,
) -> SolvedWheels:
    """Call ``solve``. If it refuses a package that another CUDA series would suit, try that one."""
    try:
        return solve(request, cuda)
    except UnfitPackageError as error:
        suitable = _list_suitable_series(error.releases, target, resolver)
        for series in islice(suitable, _MAX_SERIES):
            # Some series are only on PyTorch's index, which may be out of reach.
            with suppress(ConflictError, IncompatibleError, IndexUnreachableError):
                solved = solve(structs.replace(request, cuda=None), series)
                return _add_note(solved, error)
        raise


def _list_suitable_series(
    releases: Mapping[str, UnfitRelease], target: Target, resolver: DependencyResolver
) -> Iterator[str]:
    """Yield the CUDA series that the request allows and that all the releases run with."""
    matrix = resolver.matrix
    solved = next((release.solved for release in releases.values() if release.solved), None)
    refused = solved.choice.candidate.cuda if solved else None
    if solved is None or refused is None:
        return
    if all(_runs_with(refused, name, each, target, matrix) for name, each in releases.items()):
        # They were refused for a reason that has nothing to do with CUDA.
        return
    seen = {refused}
    vendor = resolver.sources.vendor_allowed
    for candidate in list_candidates(solved.request, target, vendor=vendor, matrix=matrix):
        series = candidate.cuda
        if series is None or series in seen or candidate.needs_base:
            continue
        seen.add(series)
        if all(_runs_with(series, name, each, target, matrix) for name, each in releases.items()):
            yield series


def _runs_with(cuda: str, name: str, release: UnfitRelease, target: Target, matrix: Matrix) -> bool:
    version, scan = release.package.version, release.package.scan
    if scan:
        return not judge_scan(name, version, scan, target.machines, cuda, matrix).problems
    verdicts = (judge_release(name, version, machine, matrix, cuda) for machine in target.machines)
    return not any(verdict.problems for verdict in verdicts)


def _add_note(solved: SolvedWheels, error: UnfitPackageError) -> SolvedWheels:
    candidate = solved.choice.candidate
    builds = " and ".join(part.label(candidate.cuda or "") for part in candidate.parts)
    note = f"Chose {builds}, because {error.resolution.problems[0].message}"
    return solved._replace(choice=solved.choice._replace(notes=[*solved.choice.notes, note]))
