"""Solve conda packages for one CUDA range and one build of each framework."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.conda_frameworks import find_conda_framework
from envbuild.indexes.conda_solver import CondaConflictError, CondaQuery, CondaRecord, CondaSolver
from envbuild.locking.conda.cuda_fit import CudaFit
from envbuild.locking.conda.framework_builds import FrameworkBuild
from envbuild.locking.conda.substitutes import Option, Wanted
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import version_series
from envbuild.model.conda_spec import CondaSpec

# This rules out PyPy and the free-threaded build.
_CPYTHON_ABI = CondaSpec("python_abi", build=r"^.*_cp\d+m?u?$")
_YEAR_OF_PYTHON_ABI = 2020
# The specs at the top level of rattler's explanation. Reading them only saves solves.
_SPEC_IN_CONFLICT = re.compile(r"(?:^[├└]─|because of:) (?:\S+::)?([\w.-]+)", re.MULTILINE)

Choices = list[tuple[Wanted, Option]]
"""The option that was chosen for each package."""


class Foundation(NamedTuple):
    """What the other packages of an environment have to fit."""

    pythons: tuple[str, ...]
    cuda_series: tuple[str, ...]
    builds: tuple[FrameworkBuild, ...] = ()
    """The frameworks that come from conda."""
    companions: tuple[CondaSpec, ...] = ()
    wheel_frameworks: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """The conda names of the frameworks that come from wheels, each with its possible versions."""


class SolvedEnvironment(NamedTuple):
    """The conda packages of an environment, with stand-ins for those that come from wheels."""

    records: list[CondaRecord]
    python: str
    stack: Candidate | None
    """The stack, if the frameworks come from conda."""


class EnvironmentSolver:
    """Solves a foundation together with chosen options, and remembers the answers."""

    def __init__(self, solver: CondaSolver, base: CondaQuery, fit: CudaFit, matrix: Matrix) -> None:
        """``base`` has the settings that all queries share, such as the ``__cuda`` version."""
        self._solver = solver
        self._base = base
        self._fit = fit
        self._matrix = matrix
        self._answers: dict[str, list[CondaRecord] | str] = {}

    def solve(self, foundation: Foundation, choices: Choices) -> SolvedEnvironment | None:
        """Return the environment, or None if there is none or its frameworks would not work."""
        outcome = self._solve_or_explain(foundation, choices)
        return None if isinstance(outcome, str) else outcome

    def explain(self, foundation: Foundation, choices: Choices) -> str:
        """Return why there is no environment. The text is empty if there is one."""
        outcome = self._solve_or_explain(foundation, choices)
        return outcome if isinstance(outcome, str) else ""

    def choose_options(
        self, foundation: Foundation, wanted: Sequence[Wanted], chosen: Choices
    ) -> Choices:
        """Add to ``chosen`` the first option of each package that still leaves a solution.

        Earlier packages get their way first. Packages are tried in groups that are halved on
        failure, so a long list takes few solves.
        """
        if len(wanted) == 1:
            for option in wanted[0].list_options():
                extended = [*chosen, (wanted[0], option)]
                if option.spec is None or self.solve(foundation, extended):
                    break
            return extended
        together = self._choose_together(foundation, wanted, chosen)
        if together is not None:
            return together
        middle = len(wanted) // 2
        chosen = self.choose_options(foundation, wanted[:middle], chosen)
        return self.choose_options(foundation, wanted[middle:], chosen)

    def _choose_together(
        self, foundation: Foundation, wanted: Sequence[Wanted], chosen: Choices
    ) -> Choices | None:
        """Solve a group at once. The last package that a conflict names gets its next option.

        Return None if that would need the user's consent, or if the conflict names none of them.
        """
        remaining = [package.list_options() for package in wanted]
        options = [next(each) for each in remaining]
        while True:
            extended = [*chosen, *zip(wanted, options, strict=True)]
            conflict = self.explain(foundation, extended) if wanted else ""
            if not conflict:
                return extended
            names = _SPEC_IN_CONFLICT.findall(conflict)
            involved = [i for i, o in enumerate(options) if o.spec and o.spec.name in names]
            if not involved:
                return None
            options[involved[-1]] = next(remaining[involved[-1]])
            if options[involved[-1]].needs_consent:
                return None

    def solve_for_any_gpu(self, foundation: Foundation, choices: Choices) -> list[CondaRecord]:
        """Return what conda would choose with the newest driver, or nothing if that fails."""
        unlimited = foundation._replace(cuda_series=tuple(self._matrix.toolkits))
        query = self._make_query(unlimited, choices)
        selecting = {build.constraint for build in foundation.builds}
        constraints = [spec for spec in query.constraints if spec not in selecting]
        constraints += [
            CondaSpec(spec.name, build="*cu*") for spec in selecting if spec.build != "*"
        ]
        newest = unlimited.cuda_series[-1]
        answer = self._ask(query._replace(constraints=constraints, cuda=newest))
        return [] if isinstance(answer, str) else answer

    def _solve_or_explain(
        self, foundation: Foundation, choices: Choices
    ) -> SolvedEnvironment | str:
        records = self._ask(self._make_query(foundation, choices))
        if isinstance(records, str):
            return records
        by_name = {record.name: record for record in records}
        mismatch = self._find_extension_of_wheel(by_name)
        if mismatch:
            return mismatch
        python = version_series(by_name["python"].version)
        if not foundation.builds:
            return SolvedEnvironment(records, python, None)
        builds = [(build.framework, by_name[build.spec.name]) for build in foundation.builds]
        stack = self._fit.describe_stack(builds, records, python)
        if stack is None:
            return "The CUDA libraries that go with these packages do not run on the target."
        return SolvedEnvironment(records, python, stack)

    def _ask(self, query: CondaQuery) -> list[CondaRecord] | str:
        key = repr((query.specs, query.constraints, query.stand_ins, query.cuda))
        if key not in self._answers:
            try:
                self._answers[key] = self._solver.solve(query)
            except CondaConflictError as error:
                self._answers[key] = error.message
        return self._answers[key]

    def _make_query(self, foundation: Foundation, choices: Choices) -> CondaQuery:
        specs = [build.spec for build in foundation.builds]
        specs += foundation.companions
        constraints = [build.constraint for build in foundation.builds]
        constraints += self._fit.constraints(foundation.cuda_series)
        stand_ins = dict(foundation.wheel_frameworks)
        preferred = {package.name: package for package in self._base.preferred}
        for wanted, option in choices:
            if option.spec is None:
                continue
            if option.preferred:
                preferred.setdefault(option.spec.name, option.preferred.as_package())
            if option.wheel:
                earlier = stand_ins.get(option.spec.name, option.wheel_versions)
                stand_ins[option.spec.name] = tuple(
                    v for v in option.wheel_versions if v in earlier
                )
            if wanted.install:
                specs.append(option.spec)
            else:
                constraints.append(option.spec)
        pythons = "|".join(f"{python}.*" for python in foundation.pythons)
        specs.append(CondaSpec("python", pythons))
        constraints += [CondaSpec("python_abi", pythons), _CPYTHON_ABI]
        as_of = self._base.as_of
        if as_of is None or as_of.year > _YEAR_OF_PYTHON_ABI:
            specs.append(CondaSpec("python_abi"))
        return self._base._replace(
            specs=specs,
            constraints=constraints,
            stand_ins=stand_ins,
            preferred=list(preferred.values()),
        )

    def _find_extension_of_wheel(self, records: Mapping[str, CondaRecord]) -> str | None:
        """Describe a package that was compiled against conda's framework but would get the wheel.

        The two builds of a framework differ in their C++ interface.
        """
        for record in records.values():
            if record.subdir == "noarch":
                continue
            for name in record.dependency_names:
                is_wheel = name in records and records[name].is_stand_in
                if is_wheel and find_conda_framework(name, self._matrix):
                    return (
                        f"{record.name} is compiled against conda's {name}, and this environment "
                        f"has {name}'s wheel."
                    )
        return None


def first_options(wanted: Sequence[Wanted]) -> Choices:
    """Choose the best option of every package."""
    return [(package, next(package.list_options())) for package in wanted]
