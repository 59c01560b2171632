"""Solve a request on several Pythons, so that the results can be compared."""

from collections import Counter
from collections.abc import Iterable, Sequence

from packaging.requirements import Requirement
from packaging.version import Version

from envbuild.compatibility.candidates import Candidate
from envbuild.locking.lock_assembly import find_indirect_frameworks
from envbuild.locking.solvers.interface import (
    ChosenFiles,
    IndexUnreachableError,
    SolverQuery,
    accepts_file,
    reading_indexes,
)
from envbuild.locking.stack_search.python_ranking import (
    PythonTrial,
    framework_versions,
    has_drawbacks,
    newest_python_for_sources,
    rank_trials,
    sdists_needing_other_python,
)
from envbuild.locking.stack_search.search_state import StackSearch, framework_bounds, upper_bounds
from envbuild.matrix.versions import parse_version
from envbuild.util.errors import BadInputError


class FrameworkNeeded(Exception):
    """The request names no framework, but its packages depend on these distributions of one."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(names)
        self.names = names


def run_python_trials(search: StackSearch, best: Candidate) -> list[PythonTrial]:
    """Solve the request on several Pythons, and return the successful results, best first.

    ``best`` is the highest-ranked stack for the target. Its preferred Pythons are tried first. Any
    Python is tried only if it may give a better result than the best one so far.
    """
    resolver = search.resolver
    likely_pythons, other_pythons = search.pythons_to_try(best)
    trials = _add_trials(search, [], likely_pythons)
    if (
        not trials
        or sdists_needing_other_python(trials[0], resolver)
        or _has_later_release_only_on(other_pythons, trials[0], search)
    ):
        trials = _add_trials(search, trials, other_pythons)
    else:
        python = newest_python_for_sources(trials[0], resolver)
        if python in other_pythons and python in best.pythons:
            trials = _add_trials(search, trials, [python])
    if trials:
        _raise_if_framework_needed(search, trials[0])
    return trials


def _add_trials(
    search: StackSearch, trials: list[PythonTrial], pythons: Sequence[str]
) -> list[PythonTrial]:
    """Try those of ``pythons`` that may improve on ``trials``. Return all trials, best first."""
    requested = _list_requested(search)
    all_pythons = [python for python in search.matrix.pythons if python != "2.7"]
    remaining = [python for python in pythons if not search.find_pin_conflict(python)]
    while remaining:
        python = _choose_next_python(search, trials, remaining)
        remaining.remove(python)
        if not all(_may_do_better(python, trial, search) for trial in trials):
            continue
        floors = _list_floors(python, trials[0], search) if trials else []
        trial = _try_python(search, python, floors)
        if trial is None:
            continue
        if not any(_has_later_releases(requested, other, trial, search) for other in all_pythons):
            # No other Python has newer releases, which might do without the framework.
            _raise_if_framework_needed(search, trial)
        trials = rank_trials([*trials, trial], requested, search.resolver)
    return trials


def _list_requested(search: StackSearch) -> list[str]:
    return [package.name for package in search.user_packages if not package.url]


def _choose_next_python(search: StackSearch, trials: list[PythonTrial], pythons: list[str]) -> str:
    """Return the one of ``pythons`` that is the likeliest to give the best result."""
    if not trials:
        # The newest Pythons lack wheels, and the oldest ones lack releases. Either can make the
        # solver go through every old release of a package.
        return pythons[len(pythons) // 2]
    catalog = search.resolver.catalog
    with_wheel = Counter(
        python
        for name, sdist in search.resolver.find_sdists(trials[0].files).items()
        for python in catalog.pythons_with_wheel(name, sdist.version)
    )
    return max(pythons, key=lambda python: with_wheel[python])


def _may_do_better(python: str, trial: PythonTrial, search: StackSearch) -> bool:
    """Return whether a solution on ``python`` may rank above ``trial``. This needs no solve."""
    resolver = search.resolver
    if parse_version(python) > parse_version(trial.python) or has_drawbacks(trial, resolver):
        return True
    candidate = next(search.candidates_up_to(python, {}), None)
    own_candidate = next(search.candidates_up_to(trial.python, {}))
    if candidate and framework_versions(candidate) > framework_versions(own_candidate):
        return True
    if not _has_latest_releases(trial.files, search):
        # The latest release may need a dependency that has wheels only for older Pythons.
        return True
    return _has_later_releases(trial.files, python, trial, search)


def _has_later_releases(
    names: Iterable[str], python: str, trial: PythonTrial, search: StackSearch
) -> bool:
    """Return whether one of the packages has later wheels for ``python`` than for the trial's."""
    files, _ = search.resolver.split_off_stubs(trial.files)
    return any(
        search.resolver.catalog.has_later_release_only_for(
            name, parse_version(files[name].version), python, trial.python
        )
        for name in names
        if name in files
    )


def _list_floors(python: str, trial: PythonTrial, search: StackSearch) -> list[str]:
    """Return constraints that keep the requested packages at least as new as in ``trial``.

    A solution with older releases would lose to ``trial``, and can take minutes to find. The
    exception is an older Python that has wheels where ``trial`` builds from source.
    """
    is_older = parse_version(python) < parse_version(trial.python)
    if is_older and sdists_needing_other_python(trial, search.resolver):
        return []
    requested = _list_requested(search)
    gaining = [name for name in requested if _has_later_releases([name], python, trial, search)]
    behind = [
        package.name
        for package in search.user_packages
        if not _is_at_latest_release(package, trial.files, search)
    ]
    floors = []
    # Only the package that may gain is held, since another one may have to give way to it.
    for name in (gaining or behind)[:1] or requested:
        if name in trial.files:
            release = parse_version(trial.files[name].version)
            if not release.is_prerelease:
                floors.append(f"{name}>={release.public}")
    # On an older Python, one package may be older if another is newer.
    return floors[:1] if is_older else floors


def _raise_if_framework_needed(search: StackSearch, trial: PythonTrial) -> None:
    if not trial.candidate.parts:
        names = find_indirect_frameworks(trial.files, (), search.matrix)
        if names:
            raise FrameworkNeeded(names)


def _try_python(search: StackSearch, python: str, floors: list[str]) -> PythonTrial | None:
    """Solve the request on one Python, with the constraints ``floors``. Return None if that fails.

    The frameworks are limited to the releases in the best stack for that Python, or older releases.
    """
    newest_allowed = next(search.candidates_up_to(python, {}), None)
    earlier_bounds: list[str] = []
    while newest_allowed:
        try:
            query = search.plain_query(newest_allowed, python)
            bounds = earlier_bounds + upper_bounds(newest_allowed)
            query = query.with_constraints([b for b in bounds if _may_bind(b, query, search)])
            files = search.resolver.solve(query.with_constraints(floors))
            if floors and _has_latest_releases(files, search):
                # The solver tries the latest releases first, so the floors made no difference.
                search.resolver.remember_solution(query, files)
        except BadInputError:
            # If no other Python does better, the fallback search reports this error.
            return None
        except IndexUnreachableError as error:
            if not newest_allowed.from_vendor:
                raise
            search.vendor_index_error = error
            return _try_python(search, python, floors)
        candidate = next(search.candidates_up_to(python, files), None)
        if candidate is None:
            return None
        if framework_versions(candidate) >= framework_versions(newest_allowed):
            return PythonTrial(python, candidate, files)
        # The packages need an older framework release. Solve again, because that release may put
        # other upper limits on its dependencies. If it does not, the same solution is reused.
        earlier_bounds += framework_bounds(newest_allowed)
        newest_allowed = candidate
    return None


def _may_bind(bound: str, query: SolverQuery, search: StackSearch) -> bool:
    """Return whether an upper bound rules out any release. If not, a query can do without it."""
    if query.vendor_variant:
        return True
    requirement = Requirement(bound)
    with reading_indexes():
        files = search.resolver.index.list_files(requirement.name)
    return not all(accepts_file(requirement, file) for file in files)


def _find_latest_release(package: Requirement, search: StackSearch) -> Version | None:
    files = search.resolver.catalog.index.list_files(package.name)
    releases = {file.version for file in files if not file.yanked}
    allowed = package.specifier & search.resolver.release_limits.get(package.name, "")
    return max(allowed.filter(releases), default=None)


def _has_latest_releases(files: ChosenFiles, search: StackSearch) -> bool:
    return all(_is_at_latest_release(package, files, search) for package in search.user_packages)


def _is_at_latest_release(package: Requirement, files: ChosenFiles, search: StackSearch) -> bool:
    if package.url or package.name not in files:
        return True
    latest = _find_latest_release(package, search)
    return latest is None or latest <= parse_version(files[package.name].version)


def _has_later_release_only_on(
    pythons: Sequence[str], trial: PythonTrial, search: StackSearch
) -> bool:
    """Return whether one of ``pythons`` may give a requested package a newer release.

    That is assumed if the package's latest allowed release is newer than in ``trial``, and has
    wheels only for Pythons in ``pythons``.
    """
    catalog = search.resolver.catalog
    for package in search.user_packages:
        if _is_at_latest_release(package, trial.files, search):
            continue
        latest = _find_latest_release(package, search)
        pythons_with_wheel = catalog.pythons_with_wheel(package.name, latest) if latest else []
        if pythons_with_wheel and set(pythons_with_wheel) <= set(pythons):
            return True
    return False
