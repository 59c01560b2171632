"""List the candidate stacks for a request, solve with one of them pinned, and record failures."""

from collections.abc import Collection, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.resolver import list_candidates
from envbuild.locking.dependency_overrides import solve_keeping_extras
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import (
    ChosenFiles,
    ConflictError,
    IndexUnreachableError,
    SolverQuery,
)
from envbuild.locking.solvers.uv_errors import mentions_constraint
from envbuild.locking.stack_requirements import (
    StackRequirements,
    non_framework_requirements,
    pin_stack,
    plain_uv_query,
)
from envbuild.locking.stack_search.as_of import exempt_late_dependencies
from envbuild.matrix.versions import parse_version
from envbuild.model.gpu_binary import WheelScan
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.projects.metadata.requirement_lists import parse_requirements
from envbuild.util.errors import EnvbuildError

LIKELY_PYTHON_COUNT = 5
"""The number of preferred Python versions that are tried first."""


class StackChoice(NamedTuple):
    """A chosen stack and Python version, with the files that were solved for them."""

    candidate: Candidate
    python: str
    requirements: StackRequirements
    files: ChosenFiles
    notes: list[str]
    plain_uv_files: ChosenFiles
    """What uv alone would choose on this Python. It is empty if uv finds no solution."""
    wheels_only: tuple[str, ...]
    """The frameworks' dependencies that had to come from wheels, although uv preferred an sdist."""


class SolvedWheels(NamedTuple):
    """A stack and the files of a request's Python packages."""

    request: Request
    """The request, with the frameworks that its packages turned out to need."""
    choice: StackChoice
    stack_packages: set[str]
    """The names of the frameworks and their dependencies."""
    scans: Mapping[str, WheelScan] = MappingProxyType({})
    """What the binaries of the wheels with GPU code show, by package name."""
    vendor_urls: Mapping[str, str] = MappingProxyType({})
    """The URL of each wheel that only NVIDIA's own index has."""


class StackSearch:
    """Lists the stacks that fit a request and a target, tries them, and records the failures."""

    def __init__(
        self,
        request: Request,
        target: Target,
        resolver: DependencyResolver,
        indirect_frameworks: Collection[str],
    ) -> None:
        self.request = request
        self.target = target
        self.resolver = resolver
        self.matrix = resolver.matrix
        self.vendor_allowed = resolver.sources.vendor_allowed
        self.user_packages = non_framework_requirements(request, resolver.matrix)
        self.attempts = 0
        self.conflicts: list[ConflictError] = []
        self.vendor_index_error: IndexUnreachableError | None = None
        """The error from PyTorch's index, if it was unreachable. Its builds are then skipped."""
        self._indirect_frameworks = indirect_frameworks

    def candidates(self) -> Iterator[Candidate]:
        """Yield the stacks that fit the target, best first."""
        has_stack_with_own_cuda = False
        for candidate in list_candidates(
            self.request, self.target, vendor=self.vendor_allowed, matrix=self.matrix
        ):
            # Stacks that need CUDA from a base image come last, and are only a last resort.
            if not candidate.needs_base:
                has_stack_with_own_cuda = True
            elif has_stack_with_own_cuda:
                return
            if not (candidate.from_vendor and self.vendor_index_error):
                yield candidate

    def candidates_up_to(self, python: str, files: ChosenFiles) -> Iterator[Candidate]:
        """Yield the stacks for this Python whose frameworks are no newer than in ``files``."""
        for candidate in self.candidates():
            is_too_new = any(
                parse_version(build.version)
                > parse_version(parse_version(files[build.package].version).public)
                for _, build in candidate.parts
                if build.package in files
            )
            if python in candidate.pythons and not is_too_new:
                yield candidate

    def pythons_to_try(self, best: Candidate) -> tuple[list[str], list[str]]:
        """Return two lists of Python versions: those to try first, and those to try later.

        The first list has the preferred Pythons of the stack ``best``. The second has the other
        Pythons that any candidate stack supports.
        """
        likely = [python for python in best.pythons if not best.python_warnings(python)]
        likely = likely[:LIKELY_PYTHON_COUNT]
        all_pythons = dict.fromkeys(python for c in self.candidates() for python in c.pythons)
        others = [python for python in all_pythons if python not in likely]
        # Solving for Python 2.7 is slow, and it is never better than a Python 3 that works.
        if likely and "2.7" in others:
            others.remove("2.7")
        return likely, others

    def find_pin_conflict(self, python: str) -> ConflictError | None:
        """Return why one of the user's pins rules out a Python with any stack, if one does."""
        request = self.request
        lines = (*request.requirements, *request.constraints, *request.overrides)
        given_by_url = {line.name for line in parse_requirements(lines) if line.url}
        for package in self.user_packages:
            if package.name in given_by_url:
                continue
            try:
                self.resolver.check_pin_supports_python(package, python)
            except ConflictError as error:
                return error
            except EnvbuildError:
                # The sdist cannot be downloaded. That matters only if a solution needs it.
                continue
        return None

    def plain_query(self, candidate: Candidate, python: str) -> SolverQuery:
        """Return the query that the user would give to uv if they did not use envbuild.

        It pins no framework. See ``plain_uv_query`` for how ``candidate`` is used.
        """
        query = plain_uv_query(
            candidate, self.request, python, self._indirect_frameworks, self.matrix
        )
        return exempt_late_dependencies(query, candidate, self.resolver.catalog)

    def try_stack(
        self, candidate: Candidate, python: str, constraints: list[str] | None = None
    ) -> StackChoice | None:
        """Solve the request with the stack ``candidate`` pinned, and any extra ``constraints``.

        Return None if there is no solution, or if the stack needs PyTorch's index and that index is
        unreachable.
        """
        self.attempts += 1
        try:
            return self._solve_stack(candidate, python, constraints or [])
        except ConflictError as error:
            # Do not record a conflict that may come from constraints which this search added. The
            # user did not write them, and would be confused.
            if not constraints:
                self.conflicts.append(_attribute_caps(error, candidate))
        except IndexUnreachableError as error:
            if not candidate.from_vendor:
                raise
            self.vendor_index_error = error
        return None

    def _solve_stack(
        self, candidate: Candidate, python: str, constraints: list[str]
    ) -> StackChoice:
        plain_uv_files = self._solve_like_plain_uv(candidate, python)
        uv_versions = {name: file.version for name, file in plain_uv_files.items()}
        requirements = pin_stack(
            candidate, self.request, python, preferred_versions=uv_versions, matrix=self.matrix
        )
        stack_query = exempt_late_dependencies(
            requirements.stack_query, candidate, self.resolver.catalog
        )
        requirements = requirements._replace(stack_query=stack_query)
        query = requirements.full_query().with_constraints(constraints)
        query = self._limit_stack_to_wheels(query, stack_query)
        files = solve_keeping_extras(query, self.resolver)
        notes = []
        if self.vendor_index_error:
            notes.append(
                "The vendor's index could not be reached, so this is the best build on the "
                "default index. `make --upgrade` tries again."
            )
        return StackChoice(
            candidate, python, requirements, files, notes, plain_uv_files, query.wheels_only
        )

    def _solve_like_plain_uv(self, candidate: Candidate, python: str) -> ChosenFiles:
        """Return what uv, which knows nothing about GPUs, would choose for the request."""
        if python == "2.7":
            return {}
        try:
            query = self.plain_query(candidate, python)
            with self.resolver.limiting({}):
                return self.resolver.solve(query, allow_unreadable_sdists=True)
        except ConflictError:
            return {}

    def _limit_stack_to_wheels(self, query: SolverQuery, stack_query: SolverQuery) -> SolverQuery:
        """Return ``query``, changed so that the frameworks' compiled dependencies come from wheels.

        Source packages are built only after the frameworks are installed, so nothing that a
        framework needs can be built from source. ``stack_query`` is the query for the frameworks
        alone.
        """
        resolver, catalog = self.resolver, self.resolver.catalog
        while True:
            compiled = [
                name
                for name in resolver.find_sdists(resolver.solve(query))
                if catalog.has_linux_binaries(name) and not catalog.has_optional_c_code(name)
            ]
            if not compiled:
                return query
            stack_files = resolver.solve(stack_query)
            to_limit = [n for n in compiled if n in stack_files and n not in query.wheels_only]
            if not to_limit:
                return query
            query = query._replace(wheels_only=(*query.wheels_only, *to_limit))


def upper_bounds(candidate: Candidate) -> list[str]:
    """Return constraints that rule out framework releases newer than the candidate's.

    The upper limits that those releases need on other packages, such as ``numpy<2``, are included.
    """
    return framework_bounds(candidate) + [cap for _, build in candidate.parts for cap in build.caps]


def framework_bounds(candidate: Candidate) -> list[str]:
    """Return those of the ``upper_bounds`` that are on the frameworks themselves."""
    return [f"{build.package}<={build.version}" for _, build in candidate.parts if build.package]


def _attribute_caps(error: ConflictError, candidate: Candidate) -> ConflictError:
    """Add to a conflict's message which framework needs each cap, such as ``numpy<2``.

    envbuild adds these upper limits, but uv reports them as if the user had required them.
    """
    message = error.message
    for framework, build in candidate.parts:
        for cap in build.caps:
            if mentions_constraint(error, cap):
                message += f" The cap {cap} is needed by {framework.name} {build.version}."
    return ConflictError(message, error.hint)
