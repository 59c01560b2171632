"""Refuse a request because one of its GPU packages does not run on the target."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.resolver import IncompatibleError, Resolution, build_refusal
from envbuild.locking.gpu_packages.package_judge import JudgedPackage
from envbuild.locking.gpu_packages.release_notes import find_dependent
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.stack_search.search_state import SolvedWheels
from envbuild.matrix.causes import Problem
from envbuild.model.request import Request
from envbuild.model.target import Target


class UnfitRelease(NamedTuple):
    """A release that does not run."""

    package: JudgedPackage
    solved: SolvedWheels | None
    """The solution that had it. None if it was ruled out before solving."""


class UnfitPackageError(IncompatibleError):
    """A package has no release that the requirements allow and that runs on the target."""

    def __init__(
        self,
        resolution: Resolution,
        releases: Mapping[str, UnfitRelease],
        dependents: dict[str, str],
    ) -> None:
        super().__init__(resolution)
        self.releases = releases
        """The release of each package that does not run."""
        self.dependents = dependents
        """The version of each requested package that requires one of those."""


def refuse_releases(
    unfit: Mapping[str, UnfitRelease],
    request: Request,
    target: Target,
    resolver: DependencyResolver,
) -> UnfitPackageError:
    """Return the error for these packages, with the stacks that work if the matrix can tell."""
    matrix = resolver.matrix
    requested = {Requirement(text).name for text in request.requirements}
    problems = []
    dependents = {}
    for name, (package, solved) in unfit.items():
        prefix = ""
        if solved and name not in requested:
            dependent = find_dependent(name, solved.choice, resolver)
            if dependent:
                dependents[dependent] = solved.choice.files[dependent].version
                prefix = f"{dependent} {dependents[dependent]} needs {name}. "
        problems += [
            Problem(each.cause, prefix + each.message) for each in package.verdict.problems
        ]

    versions = {release.package.version for release in unfit.values()}
    refusal = Resolution(False, None, tuple(problems), (), (), target)
    if all(name in requested and matrix.package_named(name) for name in unfit):
        vendor = resolver.sources.vendor_allowed
        refusal = build_refusal(problems, request, target, vendor=vendor, matrix=matrix)
        # The matrix may lack the row that would tell it what the wheel has just shown.
        alternatives = [
            stack
            for stack in refusal.alternatives
            if stack.packages and versions.isdisjoint(stack.packages.values())
        ]
        refusal = structs.replace(refusal, alternatives=tuple(alternatives))
    return UnfitPackageError(refusal, unfit, dependents)
