"""Choose the best stack on which the user's packages can be installed.

1. uv solves the request on the likely Python versions, with no framework newer than the target
   allows. Each such solve is called a trial (see ``python_trials.py``).
2. The best trial decides the Python and the framework releases. The request is solved again with
   builds of those releases pinned.
3. If no trial leads to a solution, the stacks are tried one by one (see ``fallback.py``).
"""

from collections.abc import Collection, Sequence
from itertools import chain, islice

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.overrides import Overrides
from envbuild.compatibility.requested_frameworks import find_owning_framework
from envbuild.compatibility.resolver import require_buildable
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.stack_search.fallback import explain_failure, find_any_stack
from envbuild.locking.stack_search.python_ranking import PythonTrial, find_outdated_packages
from envbuild.locking.stack_search.python_trials import run_python_trials
from envbuild.locking.stack_search.search_state import StackChoice, StackSearch
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version
from envbuild.model.request import Request
from envbuild.model.target import Target

_STACKS_PER_TRIAL = 4


def choose_stack(
    request: Request,
    target: Target,
    resolver: DependencyResolver,
    indirect_frameworks: Collection[str],
) -> StackChoice:
    """Return the best stack and Python that have a solution, with its files.

    ``indirect_frameworks`` are in the request only because the user's packages depend on them.
    """
    search = StackSearch(request, target, resolver, indirect_frameworks)
    require_buildable(request, target, vendor=search.vendor_allowed, matrix=resolver.matrix)
    best = next(search.candidates())
    _require_python_for_pins(search, best)
    trials = run_python_trials(search, best) if search.user_packages else []
    for trial in trials:
        choice = _pin_stack_of_trial(search, trial)
        if choice:
            return _add_python_note(choice, trials)
    choice = find_any_stack(search, best, [trial.python for trial in trials])
    if choice is None:
        raise explain_failure(search, best)
    return choice


def _require_python_for_pins(search: StackSearch, best: Candidate) -> None:
    """Raise ``ConflictError`` if the user's pins rule out every Python that a stack has."""
    conflicts = {}
    for python in chain(*search.pythons_to_try(best)):
        conflict = search.find_pin_conflict(python)
        if conflict is None:
            return
        conflicts[python] = conflict
    if conflicts:
        raise conflicts[min(conflicts, key=parse_version)]


def _pin_stack_of_trial(search: StackSearch, trial: PythonTrial) -> StackChoice | None:
    """Solve the request again, with exact framework builds for the releases that ``trial`` found.

    First try to keep every other package at its version in the trial. If that fails, require only
    that the requested packages are no older than in the trial. Return None if no stack works.
    """
    files, _ = search.resolver.split_off_stubs(trial.files)
    releases = {
        name: parse_version(file.version).public
        for name, file in files.items()
        if not _is_decided_by_stack(name, search.matrix)
    }
    same_versions = [f"{name}=={release}" for name, release in releases.items()]
    requested_not_older = [
        f"{package.name}>={releases[package.name]}"
        for package in search.user_packages
        if package.name in releases and not package.url
    ]
    candidates = search.candidates_up_to(trial.python, trial.files)
    for candidate in islice(candidates, _STACKS_PER_TRIAL):
        for constraints in (same_versions, requested_not_older):
            choice = search.try_stack(candidate, trial.python, constraints)
            if choice:
                return choice
    return None


def _is_decided_by_stack(name: str, matrix: Matrix) -> bool:
    """Return whether the choice of a framework's build decides this package's version.

    For example, each build of torch requires one version of Triton.
    """
    if find_owning_framework(name, matrix):
        return True
    # These are the same pins that an override of the framework would drop.
    override_all = Overrides(Request(overrides=tuple(matrix.frameworks)), matrix)
    return override_all.dependent_pin_action(name) == "drop"


def _add_python_note(choice: StackChoice, trials: Sequence[PythonTrial]) -> StackChoice:
    """Add a note if a newer Python would have later releases of the requested packages."""
    requested = sorted(set(choice.requirements.requested))
    outdated = find_outdated_packages(choice.python, choice.files, trials, requested)
    if not outdated:
        return choice
    note = (
        f"Python {choice.python} was chosen because it has the wheels or releases that the "
        f"packages need. That gives {', '.join(outdated)}. Use --python to choose another."
    )
    return choice._replace(notes=[*choice.notes, note])
