"""Finding the best stack that the user's other packages allow.

uv solves the request on each likely Python, with no framework newer than the target allows. The
best of these trials gives the Python and the frameworks' releases, and that stack is then pinned.
"""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from packaging.version import Version

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.resolver import (
    IncompatibleError,
    ranked,
    refused,
    require_buildable,
    resolve,
)
from envbuild.locking import python_choice
from envbuild.locking.as_of import with_later_dependencies
from envbuild.locking.dependency_overrides import overrides_for
from envbuild.locking.python_choice import Trial
from envbuild.locking.solvers.query import ConflictError, Found, IndexUnreachableError, Query
from envbuild.locking.solvers.resolvelib_solver import c_is_optional
from envbuild.locking.solvers.solver import Solver
from envbuild.locking.stack_requirements import (
    Inputs,
    as_requested,
    follows_framework,
    inputs_for,
    other_names,
    other_packages,
)
from envbuild.matrix.causes import Problem
from envbuild.matrix.versions import version
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.util.errors import BadInputError

# Each attempt is a run of uv. A request that needs more has no answer worth the wait.
_MAX_ATTEMPTS = 60
_STACKS_PER_TRIAL = 4
_LIKELY_PYTHONS = 5
_NO_CEILING = Version("9999")


class Choice(NamedTuple):
    candidate: Candidate
    python: str
    inputs: Inputs
    wheels: dict[str, Found]
    notes: list[str]
    reference: dict[str, Found]
    """What uv alone chooses on that Python. Empty where it finds no solution."""
    wheels_only: tuple[str, ...]
    """The frameworks' dependencies that were kept to releases with wheels."""


def choose(request: Request, target: Target, solver: Solver, unnamed: Collection[str]) -> Choice:
    """Return the best stack and Python that can be solved, with its files.

    ``unnamed`` are the frameworks in the request that only the user's packages brought.
    """
    vendor = solver.sources.vendor_allowed
    require_buildable(request, target, vendor=vendor)
    search = _Search(request, target, solver, vendor, unnamed)
    best = next(search.candidates())
    trials = search.trials(best) if other_packages(request) else []
    for trial in trials:
        if choice := search.from_trial(trial):
            return choice._replace(notes=choice.notes + _python_notes(choice, trials))
    if choice := search.any_stack(best, [trial.python for trial in trials]):
        return choice
    raise search.failure(best)


@dataclass
class _Search:
    request: Request
    target: Target
    solver: Solver
    vendor: bool
    unnamed: Collection[str]
    conflicts: list[ConflictError] = field(default_factory=list)
    unreachable: IndexUnreachableError | None = None
    attempts: int = 0

    def candidates(self) -> Iterator[Candidate]:
        for place, candidate in enumerate(ranked(self.request, self.target, vendor=self.vendor)):
            if place == 0:
                from_base = candidate.needs_base
            elif candidate.needs_base and not from_base:
                return
            if not (candidate.from_vendor and self.unreachable):
                yield candidate

    def trials(self, best: Candidate) -> list[Trial]:
        """Solve on the best stack's Pythons, and on the others where those fall short."""
        packages = other_packages(self.request)
        named = [item.name for item in packages if not item.url]
        likely, others = self._pythons(best)
        trials = python_choice.best_first(self._try_pythons(likely), named, self.solver)
        if (
            not trials
            or python_choice.needing_other_python(trials[0], self.solver)
            or python_choice.has_later_release_on(others, trials[0], packages, self.solver)
        ):
            more = others
        else:
            for_sdists = python_choice.python_for_sdists(trials[0], self.solver)
            more = [python for python in others if python == for_sdists and python in best.pythons]
        return python_choice.best_first(trials + self._try_pythons(more), named, self.solver)

    def from_trial(self, trial: Trial) -> Choice | None:
        """Pin a stack for the trial's frameworks, and keep as much of the trial as it allows."""
        releases = {
            name: version(found.version).public
            for name, found in trial.solved.items()
            if not follows_framework(name) and not self.solver.source_of(found.url)
        }
        named = [item.name for item in other_packages(self.request) if not item.url]
        pins = [f"{name}=={release}" for name, release in releases.items()]
        floors = [f"{name}>={releases[name]}" for name in named if name in releases]
        for candidate in islice(self._stacks_for(trial.python, trial.solved), _STACKS_PER_TRIAL):
            for constraints in (pins, floors):
                if choice := self._exactly(candidate, trial.python, constraints):
                    return choice
        return None

    def any_stack(self, best: Candidate, preferred: Sequence[str]) -> Choice | None:
        """Take the newest stack that can be solved, with any releases of the user's packages."""
        # For each Python, the newest release of the first framework that the packages allow.
        ceilings: dict[str, Version | None] = {}
        if other_packages(self.request) and not preferred:
            outcomes = self._packages_alone(best, best)
            ceilings = {
                p: None for p, found in outcomes.items() if isinstance(found, ConflictError)
            }
        for candidate in self.candidates():
            release = version(candidate.parts[0].build.version if candidate.parts else "0")
            pythons = [python for python in preferred if python in candidate.pythons]
            for python in dict.fromkeys([*pythons, *candidate.pythons]):
                ceiling = ceilings.get(python, release)
                if ceiling is None or ceiling < release or self.attempts >= _MAX_ATTEMPTS:
                    continue
                if choice := self._exactly(candidate, python, []):
                    return choice
                if candidate.from_vendor and self.unreachable:
                    break
                ceilings[python] = self._ceiling(candidate, python)
        return None

    def failure(self, best: Candidate) -> Exception:
        """Why nothing could be locked: the packages themselves, or the stacks that they need."""
        outcomes = list(self._packages_alone(best, None).values())
        solved = next((found for found in outcomes if isinstance(found, dict)), None)
        if solved is None:
            return _clearest([found for found in outcomes if isinstance(found, ConflictError)])
        if self.unreachable:
            return self.unreachable
        for framework, build in best.parts:
            if build.package in solved:
                release = version(solved[build.package].version).base_version
                needed = Request.parse([f"{framework.name}=={release}"])
                if problems := resolve(needed, self.target, vendor=self.vendor).problems:
                    message = f"The other packages need {framework.name} {release}. "
                    found = [Problem(problems[0].cause, message + problems[0].message)]
                    refusal = refused(found, needed, self.target, vendor=self.vendor)
                    return IncompatibleError(refusal)
        for python in [] if self.conflicts else best.pythons:
            self._exactly(best, python, [])
        return _clearest(self.conflicts)

    def _pythons(self, best: Candidate) -> tuple[list[str], list[str]]:
        """Return the Pythons to try first, and all others for which some stack fits."""
        every = dict.fromkeys(python for other in self.candidates() for python in other.pythons)
        likely = [python for python in best.pythons if not best.python_warnings(python)]
        likely = likely[:_LIKELY_PYTHONS]
        others = [python for python in every if python not in likely]
        # Solving for Python 2.7 is slow, and it is never better than a Python 3 that works.
        return likely, [python for python in others if python != "2.7" or not likely]

    def _try_pythons(self, pythons: Sequence[str]) -> list[Trial]:
        with ThreadPoolExecutor(_LIKELY_PYTHONS) as pool:
            return [trial for trial in pool.map(self._trial, pythons) if trial]

    def _trial(self, python: str) -> Trial | None:
        limit = next(self._stacks_for(python, {}), None)
        while limit:
            try:
                query = self._as_requested(limit, python)
                query = query._replace(constraints=query.constraints + _limits(limit))
                solved = self.solver.solve(query)
            except BadInputError:
                # If no Python does better, the search for any stack meets this error again.
                return None
            except IndexUnreachableError as error:
                if not limit.from_vendor:
                    raise
                self.unreachable = error
                return self._trial(python)
            candidate = next(self._stacks_for(python, solved), None)
            if candidate and _is_older(candidate, limit):
                # The packages need an older framework, which may have caps of its own.
                limit = candidate
            else:
                return candidate and Trial(python, candidate, solved)
        return None

    def _stacks_for(self, python: str, solved: dict[str, Found]) -> Iterator[Candidate]:
        """Yield the stacks on this Python with no framework newer than in the solution."""
        for candidate in self.candidates():
            is_too_new = any(
                version(build.version) > version(version(solved[build.package].version).public)
                for _, build in candidate.parts
                if build.package in solved
            )
            if python in candidate.pythons and not is_too_new:
                yield candidate

    def _exactly(self, candidate: Candidate, python: str, kept: Sequence[str]) -> Choice | None:
        """Solve with the stack pinned. ``kept`` are constraints that come from a trial."""
        self.attempts += 1
        try:
            reference = self._reference(candidate, python)
            preferred = {name: found.version for name, found in reference.items()}
            inputs = inputs_for(candidate, self.request, python, preferred)
            framework = with_later_dependencies(inputs.framework, candidate, self.solver)
            inputs = inputs._replace(framework=framework)
            query = self._with_wheels_for_frameworks(inputs.query(*kept), inputs)
            wheels = self.solver.complete(query, self.solver.compile(query))
        except ConflictError as error:
            if not kept:
                self.conflicts.append(_with_caps(error, candidate))
            return None
        except IndexUnreachableError as error:
            if not candidate.from_vendor:
                raise
            self.unreachable = error
            return None
        notes = []
        if self.unreachable:
            notes.append(
                "The vendor's index could not be reached, so this is the best build on the "
                "default index. `make --upgrade` tries again."
            )
        return Choice(candidate, python, inputs, wheels, notes, reference, query.wheels_only)

    def _reference(self, candidate: Candidate, python: str) -> dict[str, Found]:
        """Return what uv would choose for the request on this Python, knowing nothing of GPUs."""
        if python != "2.7":
            with suppress(ConflictError):
                return self.solver.solve(self._as_requested(candidate, python), to_compare=True)
        return {}

    def _as_requested(self, candidate: Candidate, python: str) -> Query:
        query = as_requested(candidate, self.request, python, self.unnamed)
        return with_later_dependencies(query, candidate, self.solver)

    def _with_wheels_for_frameworks(self, query: Query, inputs: Inputs) -> Query:
        """Sources are compiled on top of the frameworks, so what those need must be wheels."""
        while True:
            compiled = [
                name
                for name in self.solver.sdists_in(self.solver.solve(query))
                if self.solver.sdists.has_binary_wheels(name) and not c_is_optional(name)
            ]
            needed = self.solver.solve(inputs.framework) if compiled else {}
            names = [name for name in compiled if name in needed and name not in query.wheels_only]
            if not names:
                return query
            query = query._replace(wheels_only=(*query.wheels_only, *names))

    def _packages_alone(
        self, best: Candidate, limit: Candidate | None
    ) -> dict[str, dict[str, Found] | ConflictError]:
        """Solve the user's packages on the best stack's Pythons, or failing that on the others'."""
        outcomes: dict[str, dict[str, Found] | ConflictError] = {}
        with ThreadPoolExecutor(_LIKELY_PYTHONS) as pool:
            for pythons in self._pythons(best):
                found = pool.map(lambda python: self._loosely(limit, python, True), pythons)
                outcomes.update(zip(pythons, found, strict=True))
                if any(isinstance(outcome, dict) for outcome in outcomes.values()):
                    break
        return outcomes

    def _ceiling(self, candidate: Candidate, python: str) -> Version | None:
        wheels = self._loosely(candidate, python, False)
        if not isinstance(wheels, dict):
            return None
        found = candidate.parts and wheels.get(candidate.parts[0].build.package)
        return version(version(found.version).base_version) if found else _NO_CEILING

    def _loosely(
        self, limit: Candidate | None, python: str, packages_first: bool
    ) -> dict[str, Found] | ConflictError:
        """Solve the user's packages with any framework release, up to that of ``limit``.

        uv gives its newest release to whichever requirement comes first.
        """
        packages = [str(item) for item in other_packages(self.request)]
        limits = _limits(limit) if limit else []
        constraints = [text for text in self.request.constraints if "+" not in text]
        has_framework = limit and limit.parts and limit.parts[0].build.package
        wanted = limits[:1] + packages if has_framework and not packages_first else packages
        excluded = other_names(limit) if limit else ()
        query = Query(wanted, constraints + limits, python, excluded=excluded)
        query = query._replace(overrides=overrides_for(self.request))
        try:
            return self.solver.compile(query, roughly=True)
        except ConflictError as error:
            return error


def _limits(candidate: Candidate) -> list[str]:
    """Constraints that allow the candidate's frameworks or older ones, within the matrix's caps."""
    builds = [build for _, build in candidate.parts]
    ceilings = [f"{build.package}<={build.version}" for build in builds if build.package]
    return ceilings + [cap for build in builds for cap in build.caps]


def _is_older(candidate: Candidate, other: Candidate) -> bool:
    releases = [version(build.version) for _, build in candidate.parts]
    return releases < [version(build.version) for _, build in other.parts]


def _python_notes(choice: Choice, trials: Sequence[Trial]) -> list[str]:
    """Say so where the choice of Python keeps a framework or a named package at an old release."""
    named = sorted(set(choice.inputs.named))
    behind = python_choice.later_releases_elsewhere(choice.python, choice.wheels, trials, named)
    if not behind:
        return []
    return [
        f"Python {choice.python} was chosen for the wheels or releases that the packages have on "
        f"it. That gives {', '.join(behind)}. --python chooses another."
    ]


def _with_caps(error: ConflictError, candidate: Candidate) -> ConflictError:
    """uv says "you require" of the matrix's caps too, so say whose they are."""
    caps = [
        f" The cap {cap} is needed by {framework.name} {build.version}."
        for framework, build in candidate.parts
        for cap in build.caps
        if cap in error.message
    ]
    return ConflictError(error.message + "".join(caps), error.hint)


def _clearest(conflicts: Sequence[ConflictError]) -> ConflictError:
    """Prefer a conflict that is not merely about one Python among the several tried."""
    plain = (c for c in conflicts if "Python" not in c.message and "wheels" not in c.message)
    return next(plain, conflicts[0])
