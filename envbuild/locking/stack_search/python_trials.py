"""Solve a request on several Pythons, so that the results can be compared."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from envbuild.compatibility.candidates import Candidate
from envbuild.locking.solvers.interface import IndexUnreachableError
from envbuild.locking.stack_search.python_ranking import (
    PythonTrial,
    framework_versions,
    newest_python_for_sources,
    rank_trials,
    sdists_needing_other_python,
)
from envbuild.locking.stack_search.search_state import (
    LIKELY_PYTHON_COUNT,
    StackSearch,
    upper_bounds,
)
from envbuild.matrix.versions import parse_version
from envbuild.util.errors import BadInputError


def run_python_trials(search: StackSearch, best: Candidate) -> list[PythonTrial]:
    """Solve the request on several Pythons, and return the successful results, best first.

    ``best`` is the highest-ranked stack for the target, and its preferred Pythons are always tried.
    Other Pythons are tried only if they may give a better result.
    """
    resolver = search.resolver
    requested = [package.name for package in search.user_packages if not package.url]
    likely_pythons, other_pythons = search.pythons_to_try(best)
    trials = rank_trials(_try_pythons(search, likely_pythons), requested, resolver)
    if (
        not trials
        or sdists_needing_other_python(trials[0], resolver)
        or _has_later_release_only_on(other_pythons, trials[0], search)
    ):
        trials += _try_pythons(search, other_pythons)
    else:
        python = newest_python_for_sources(trials[0], resolver)
        if python in other_pythons and python in best.pythons:
            trials += _try_pythons(search, [python])
    return rank_trials(trials, requested, resolver)


def _try_pythons(search: StackSearch, pythons: Sequence[str]) -> list[PythonTrial]:
    with ThreadPoolExecutor(LIKELY_PYTHON_COUNT) as pool:
        return [trial for trial in pool.map(partial(_try_python, search), pythons) if trial]


def _try_python(search: StackSearch, python: str) -> PythonTrial | None:
    """Solve the request on one Python, or return None if that fails.

    The frameworks are limited to the releases in the best stack for that Python, or older releases.
    """
    newest_allowed = next(search.candidates_up_to(python, {}), None)
    while newest_allowed:
        try:
            query = search.plain_query(newest_allowed, python)
            files = search.resolver.solve(query.with_constraints(upper_bounds(newest_allowed)))
        except BadInputError:
            # If no other Python does better, the fallback search reports this error.
            return None
        except IndexUnreachableError as error:
            if not newest_allowed.from_vendor:
                raise
            search.vendor_index_error = error
            return _try_python(search, python)
        candidate = next(search.candidates_up_to(python, files), None)
        if candidate is None:
            return None
        if framework_versions(candidate) >= framework_versions(newest_allowed):
            return PythonTrial(python, candidate, files)
        # The packages need an older framework release. Solve again, because that release may put
        # other upper limits on its dependencies.
        newest_allowed = candidate
    return None


def _has_later_release_only_on(
    pythons: Sequence[str], trial: PythonTrial, search: StackSearch
) -> bool:
    """Return whether one of ``pythons`` may give a requested package a newer release.

    That is assumed if the package's latest allowed release is newer than in ``trial``, and has
    wheels only for Pythons in ``pythons``.
    """
    catalog = search.resolver.catalog
    for package in search.user_packages:
        if package.url or package.name not in trial.files:
            continue
        releases = {
            file.version for file in catalog.index.list_files(package.name) if not file.yanked
        }
        latest = max(package.specifier.filter(releases), default=None)
        if latest and latest > parse_version(trial.files[package.name].version):
            pythons_with_wheel = catalog.pythons_with_wheel(package.name, latest)
            if pythons_with_wheel and set(pythons_with_wheel) <= set(pythons):
                return True
    return False
