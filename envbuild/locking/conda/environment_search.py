"""Search for the conda environment that is nearest to a request and runs on the target.

1. Every package is tried as it was asked for, with each CUDA range and framework build in turn.
2. If that fails, each package gets its best option that leaves a solution (``substitutes.py``).
3. The result is solved for each allowed Python, so that the wheels have a say in the Python.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rattler import Version

from envbuild.indexes.conda_solver import CondaConflictError
from envbuild.locking.conda.conda_request import CondaRequest
from envbuild.locking.conda.cuda_fit import CudaFit
from envbuild.locking.conda.environment_solver import (
    Choices,
    EnvironmentSolver,
    Foundation,
    SolvedEnvironment,
    first_options,
)
from envbuild.locking.conda.framework_builds import FrameworkBuilds
from envbuild.locking.conda.listing import PackageListing
from envbuild.locking.conda.refusal import make_refusal
from envbuild.locking.conda.substitutes import Option, Substitutes, Wanted
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import is_in_series, parse_version
from envbuild.model.conda_spec import CondaSpec
from envbuild.projects.conda.package_names import find_index_name

# An older Python is chosen only if the packages allow no newer one.
_OLDEST_DEFAULT_PYTHON = "3.8"
_OTHER_PYTHON = "No usable channel has a build of this Python that fits, so it is a later release"


class NoFrameworkBuildError(CondaConflictError):
    """No channel has a CUDA build of a framework that fits the target."""


class SearchGoal(NamedTuple):
    """What to search for. It changes as more is learnt about the frameworks and the wheels."""

    pythons: tuple[str, ...]
    frameworks: dict[str, CondaSpec]
    """The frameworks and companions that must come from conda."""
    wheel_releases: dict[str, str]
    """The releases that those frameworks would have as wheels."""
    wheel_frameworks: tuple[tuple[str, tuple[str, ...]], ...] = ()
    cuda_packages: tuple[CondaSpec, ...] = ()
    limits: tuple[Wanted, ...] = ()
    """What the wheels need of conda's packages."""


class FoundEnvironments(NamedTuple):
    """The same choices, solved for each Python that they work with."""

    foundation: Foundation
    choices: Choices
    by_python: dict[str, SolvedEnvironment]
    """The environments, best first."""
    best_pythons: list[str]
    """The Pythons that get the newest releases of the requested packages."""


class EnvironmentSearch(NamedTuple):
    """The search for one request's environment."""

    conda: CondaRequest
    solver: EnvironmentSolver
    listing: PackageListing
    substitutes: Substitutes
    builds: FrameworkBuilds
    fit: CudaFit
    required_cuda: str | None
    """The value of ``--cuda``, which is never given up."""
    matrix: Matrix

    def find(self, goal: SearchGoal) -> FoundEnvironments:
        """Return the best environments. Raise ``CondaConflictError`` if there are none."""
        attempts = list(self._list_attempts(goal))
        for keep_pins in (True, False):
            same_pins = [(f, wanted) for keeps, f, wanted in attempts if keeps == keep_pins]
            for foundation, wanted in same_pins:
                choices = first_options(wanted)
                needs_consent = any(option.needs_consent for _, option in choices)
                if not needs_consent and self.solver.solve(foundation, choices):
                    return self._solve_each_python(foundation, choices)

        refusal = None
        # Only the best foundation with the CUDA pins and the best without them are tried, since
        # this takes many solves.
        for keep_pins in (True, False):
            solvable = (
                (foundation, wanted)
                for keeps, foundation, wanted in attempts
                if keeps == keep_pins and self.solver.solve(foundation, [])
            )
            for foundation, wanted in solvable:
                choices = self.solver.choose_options(foundation, wanted, [])
                if not any(option.needs_consent for _, option in choices):
                    return self._solve_each_python(foundation, choices)
                refusal = make_refusal(foundation, choices, self.solver, self.listing, self.matrix)
                break
        raise refusal or self._explain_no_foundation(goal)

    def add_limits(
        self, found: FoundEnvironments, limits: Sequence[Wanted]
    ) -> FoundEnvironments | None:
        """Return the environments with more limits, if these need no other choice to change."""
        choices = [*first_options(limits), *found.choices]
        if not self.solver.solve(found.foundation, choices):
            return None
        return self._solve_each_python(found.foundation, choices)

    def _list_attempts(self, goal: SearchGoal) -> Iterator[tuple[bool, Foundation, list[Wanted]]]:
        """Yield whether the CUDA pins are kept, a foundation, and the packages to add to it."""
        allowed = [cuda for cuda in self.fit.series if is_in_series(cuda, self.required_cuda)]
        pinned = [cuda for cuda in allowed if is_in_series(cuda, self.conda.cuda)]
        has_pins = self.conda.cuda or any(spec.version for spec in goal.cuda_packages)
        ranges = {True: pinned, False: allowed}
        if not has_pins or not (goal.frameworks or goal.cuda_packages):
            ranges = {True: allowed}
        for keep_pins, series in ranges.items():
            if len(ranges) > 1 and keep_pins and not series:
                continue
            full = [cuda for cuda in series if cuda in self.fit.fully_supported]
            for builds in self.builds.list_combinations(
                goal.frameworks, series, goal.wheel_releases
            ):
                is_as_asked = all(
                    goal.frameworks.get(b.spec.name, b.spec) == b.spec for b in builds
                )
                own_names = {build.spec.name for build in builds}
                companions = tuple(
                    self.builds.cuda_spec_of_companion(spec, keep_build=is_as_asked)
                    for name, spec in goal.frameworks.items()
                    if name not in own_names
                )
                wanted = self._list_wanted(goal, keep_pins, keep_parts=bool(builds) and is_as_asked)
                for cuda_series in dict.fromkeys([tuple(full or series), tuple(series)]):
                    foundation = Foundation(
                        goal.pythons, cuda_series, builds, companions, goal.wheel_frameworks
                    )
                    yield keep_pins, foundation, wanted

    def _list_wanted(self, goal: SearchGoal, keep_pins: bool, keep_parts: bool) -> list[Wanted]:
        """Return the packages other than frameworks, with those that matter most first."""
        conda, substitutes = self.conda, self.substitutes
        python_packages: list[Wanted] = []
        libraries: list[Wanted] = []
        for spec in conda.others.values():
            is_python = find_index_name(spec.name, self.matrix) or spec.build.startswith("py")
            is_incidental = conda.is_export and not is_python
            (libraries if is_incidental else python_packages).append(substitutes.for_package(spec))
        # A package that has no wheel to fall back on gets its way first.
        python_packages.sort(key=lambda w: find_index_name(w.spec.name, self.matrix) is not None)

        for spec in conda.framework_parts.values():
            has_framework = goal.frameworks or goal.wheel_frameworks
            if (keep_parts and spec.name in conda.pinned) or not has_framework:
                libraries.append(substitutes.for_package(spec))
        cuda = [substitutes.for_cuda_package(s, keep_pin=keep_pins) for s in goal.cuda_packages]
        return [*goal.limits, *python_packages, *cuda, *self._python_release(), *libraries]

    def _python_release(self) -> list[Wanted]:
        """Return the options for an exact release of Python, such as ``python=3.8.13``."""
        spec = self.substitutes.in_open_channel(self.conda.python)
        if not spec.version:
            return []
        if "python" in self.conda.pinned and spec == self.conda.python:
            return [self.substitutes.for_package(spec)]

        def list_options() -> Iterator[Option]:
            for allowed in dict.fromkeys([spec, spec.without_build()]):
                if self.listing.find_records(allowed):
                    yield Option(allowed)
            yield Option(change=(_OTHER_PYTHON, spec.without_build().label))

        return [Wanted(spec, True, list_options)]

    def _solve_each_python(self, foundation: Foundation, choices: Choices) -> FoundEnvironments:
        oldest = parse_version(_OLDEST_DEFAULT_PYTHON)
        modern = [python for python in foundation.pythons if parse_version(python) >= oldest]
        older = [python for python in foundation.pythons if python not in modern]
        by_python = {}
        for pythons in (modern, older):
            for python in pythons:
                solved = self.solver.solve(foundation._replace(pythons=(python,)), choices)
                if solved:
                    by_python[python] = solved
            if by_python:
                break
        outdated = _count_outdated(list(by_python.values()), self.conda.named - {"python"})
        ranked = sorted(by_python, key=lambda python: outdated[python])
        best = [python for python in ranked if outdated[python] == outdated[ranked[0]]]
        return FoundEnvironments(foundation, choices, {p: by_python[p] for p in ranked}, best)

    def _explain_no_foundation(self, goal: SearchGoal) -> CondaConflictError:
        if goal.frameworks:
            labels = " with ".join(spec.without_build().label for spec in goal.frameworks.values())
            return NoFrameworkBuildError(
                f"No usable channel has a CUDA build of {labels} for this target and Python.",
                "Allow another release of it or of Python, or give it to pip.",
            )
        reason = self.solver.explain(Foundation(goal.pythons, tuple(self.fit.series)), [])
        return CondaConflictError(f"No channel has Python {' or '.join(goal.pythons)}. {reason}")


def _count_outdated(environments: Sequence[SolvedEnvironment], names: set[str]) -> dict[str, int]:
    """Count for each Python how many of these packages are older than with another Python."""
    versions = {
        solved.python: {r.name: Version(r.version) for r in solved.records if r.name in names}
        for solved in environments
    }
    newest: dict[str, Version] = {}
    for by_name in versions.values():
        for name, version in by_name.items():
            newest[name] = max(version, newest.get(name, version))
    return {
        python: sum(version < newest[name] for name, version in by_name.items())
        for python, by_name in versions.items()
    }
