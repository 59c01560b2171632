"""Try the candidate stacks one by one, and explain the failure if none works.

This slower search is used when comparing Python versions (``python_trials.py``) gives no stack.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from packaging.version import Version

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.resolver import IncompatibleError, build_refusal, resolve
from envbuild.locking.dependency_overrides import solver_overrides
from envbuild.locking.solvers.interface import ChosenFiles, ConflictError, SolverQuery
from envbuild.locking.solvers.uv_errors import is_specific_to_python
from envbuild.locking.stack_requirements import other_distribution_names
from envbuild.locking.stack_search.search_state import (
    LIKELY_PYTHON_COUNT,
    StackChoice,
    StackSearch,
    upper_bounds,
)
from envbuild.matrix.causes import Problem
from envbuild.matrix.versions import parse_version
from envbuild.model.request import Request
from envbuild.util.errors import EnvbuildError

# Each attempt runs uv. A request that needs more attempts is very unlikely to have a solution.
_MAX_ATTEMPTS = 60


def find_any_stack(
    search: StackSearch, best: Candidate, preferred_pythons: Sequence[str]
) -> StackChoice | None:
    """Return the best stack on which some versions of the user's packages can be installed.

    ``best`` is the highest-ranked stack for the target. For each stack, ``preferred_pythons`` are
    tried before its other Pythons. Return None if no stack works, or if the limit on attempts is
    reached.
    """
    # The Pythons on which the user's packages have no solution with any remaining stack.
    failed_pythons: set[str] = set()
    # For each Python, the newest release of the first framework that the packages allow.
    newest_allowed: dict[str, Version] = {}
    if search.user_packages and not preferred_pythons:
        _, conflicts = _solve_packages_on_each_python(search, best, newest_stack=best)
        failed_pythons.update(conflicts)

    for candidate in search.candidates():
        first_build = candidate.parts[0].build if candidate.parts else None
        release = parse_version(first_build.version if first_build else "0")
        pythons = [python for python in preferred_pythons if python in candidate.pythons]
        for python in dict.fromkeys([*pythons, *candidate.pythons]):
            if search.attempts >= _MAX_ATTEMPTS:
                return None
            if python in failed_pythons or release > newest_allowed.get(python, release):
                continue
            if search.find_pin_conflict(python):
                continue
            choice = search.try_stack(candidate, python)
            if choice:
                return choice
            if candidate.from_vendor and search.vendor_index_error:
                break
            # Solve once without pinning the stack, to learn which later stacks to skip on this
            # Python.
            outcome = _solve_packages(search, python, newest_stack=candidate, framework_first=True)
            if isinstance(outcome, ConflictError):
                failed_pythons.add(python)
            elif first_build and first_build.package in outcome:
                solved_release = parse_version(outcome[first_build.package].version)
                newest_allowed[python] = parse_version(solved_release.base_version)
    return None


def explain_failure(search: StackSearch, best: Candidate) -> EnvbuildError:
    """Return the error that best explains why no stack has a solution.

    ``best`` is the highest-ranked stack for the target.
    """
    solutions, conflicts = _solve_packages_on_each_python(search, best, newest_stack=None)
    if not solutions:
        # The packages conflict with each other, whatever the stack.
        return _clearest_conflict(list(conflicts.values()))
    if search.vendor_index_error:
        return search.vendor_index_error
    files = solutions[0]
    for framework, build in best.parts:
        if build.package not in files:
            continue
        release = parse_version(files[build.package].version).base_version
        needed = Request.parse([f"{framework.name}=={release}"])
        problems = resolve(
            needed, search.target, vendor=search.vendor_allowed, matrix=search.matrix
        ).problems
        if problems:
            message = f"The other packages need {framework.name} {release}. {problems[0].message}"
            problem = Problem(problems[0].cause, message)
            refusal = build_refusal(
                [problem], needed, search.target, vendor=search.vendor_allowed, matrix=search.matrix
            )
            return IncompatibleError(refusal)
    if not search.conflicts:
        for python in best.pythons:
            search.try_stack(best, python)
    return _clearest_conflict(search.conflicts)


def _solve_packages_on_each_python(
    search: StackSearch, best: Candidate, newest_stack: Candidate | None
) -> tuple[list[ChosenFiles], dict[str, ConflictError]]:
    """Solve the user's packages on the preferred Pythons of the stack ``best``.

    If all of those fail, try the other Pythons. ``newest_stack`` limits the frameworks' versions,
    as in ``_solve_packages``. Return the solutions, and the error for each Python that has no
    solution.
    """
    solutions = []
    conflicts = {}
    solve_on = partial(_solve_packages, search, newest_stack=newest_stack)
    with ThreadPoolExecutor(LIKELY_PYTHON_COUNT) as pool:
        for pythons in search.pythons_to_try(best):
            for python, outcome in zip(pythons, pool.map(solve_on, pythons), strict=True):
                if isinstance(outcome, ConflictError):
                    conflicts[python] = outcome
                else:
                    solutions.append(outcome)
            if solutions:
                break
    return solutions, conflicts


def _solve_packages(
    search: StackSearch, python: str, newest_stack: Candidate | None, framework_first: bool = False
) -> ChosenFiles | ConflictError:
    """Solve the user's packages without pinning a stack. Return the files, or the conflict error.

    If ``newest_stack`` is given, no framework may be newer than in that stack. With
    ``framework_first``, its first framework is listed before the user's packages, so that uv
    chooses the newest possible release of that framework.
    """
    requirements = [str(package) for package in search.user_packages]
    # A local version such as +cu126 is only on PyTorch's index, which this query does not use.
    constraints = [text for text in search.request.constraints if "+" not in text]
    excluded: tuple[str, ...] = ()
    if newest_stack:
        bounds = upper_bounds(newest_stack)
        constraints += bounds
        excluded = other_distribution_names(newest_stack)
        if framework_first and newest_stack.parts and newest_stack.parts[0].build.package:
            requirements.insert(0, bounds[0])
    overrides = solver_overrides(search.request, search.matrix)
    query = SolverQuery(requirements, constraints, python, excluded=excluded, overrides=overrides)
    try:
        return search.resolver.solve_buildable(query)
    except ConflictError as error:
        return error


def _clearest_conflict(conflicts: Sequence[ConflictError]) -> ConflictError:
    """Choose the conflict to report: the first that is not about a Python version, if there is one.

    Otherwise return the first in the list.
    """
    return next((c for c in conflicts if not is_specific_to_python(c)), conflicts[0])
