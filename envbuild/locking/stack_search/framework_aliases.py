"""Enforce requirements on a framework's alternative names, such as ``tensorflow-gpu<2.11``.

``tensorflow`` and ``tensorflow-gpu`` overwrite each other's files, so a lock has only one of them.
The solver is told to leave out the other name, and it then ignores all requirements on that name
too. This module checks those requirements against the framework release that was chosen.
"""

from collections.abc import Callable
from contextlib import suppress

from msgspec import structs

from envbuild.compatibility.overrides import Overrides
from envbuild.compatibility.resolver import IncompatibleError
from envbuild.locking.dependency_overrides import list_dependencies
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ConflictError
from envbuild.locking.stack_search.search_state import StackChoice
from envbuild.model.request import Request

# Each round is a full search for a stack.
_MAX_ROUNDS = 12


def choose_with_alias_requirements(
    request: Request, resolver: DependencyResolver, choose: Callable[[Request], StackChoice]
) -> StackChoice:
    """Call ``choose`` repeatedly, until requirements on a framework's alternative names are met.

    ``choose`` picks a stack for a request. For example, it may pick ``tensorflow`` 2.15 although a
    package requires ``tensorflow-gpu<2.11``. Then first try another release of the framework. If
    none works, try another release of the package that has the requirement.
    """
    choice = choose(request)
    rejections: list[str] = []
    for _ in range(_MAX_ROUNDS):
        unmet = _find_unmet_requirement(choice, request, resolver)
        if unmet is None:
            notes = [f"{rejection}, so that release is skipped." for rejection in rejections]
            return choice._replace(notes=choice.notes + notes)
        package, requirement = unmet

        with suppress(ConflictError, IncompatibleError):
            stricter = structs.replace(request, requirements=(*request.requirements, requirement))
            choice = choose(stricter)
            request = stricter
            continue

        release = choice.files[package].version
        rejections.append(f"{package} {release} needs {requirement}, which no usable stack meets")
        request = structs.replace(
            request, constraints=(*request.constraints, f"{package}!={release}")
        )
        try:
            choice = choose(request)
        except ConflictError:
            break
    reason = rejections[0] if rejections else "the search took too long"
    raise ConflictError(
        f"The requirements cannot be met: {reason}.",
        "To ignore that requirement, choose a release of the framework with --override.",
    )


def _find_unmet_requirement(
    choice: StackChoice, request: Request, resolver: DependencyResolver
) -> tuple[str, str] | None:
    """Find a requirement like ``tensorflow-gpu<2.11`` that the chosen framework does not meet.

    Return the package that declares it and the requirement, or None if there is no such
    requirement.
    """
    if not choice.requirements.user_requirements:
        return None
    query = choice.requirements.full_query()
    if not resolver.may_require_excluded(query, choice.files):
        return None
    releases = {framework.name: build.version for framework, build in choice.candidate.parts}
    overrides = Overrides(request, resolver.matrix).by_name
    for package, dependency in list_dependencies(query, choice.files, resolver.catalog):
        if package is None or dependency.name not in query.excluded:
            continue
        framework = resolver.matrix.framework_named(dependency.name)
        if framework is None or framework.name in overrides:
            continue
        requirement = f"{dependency.name}{dependency.specifier}"
        is_met = dependency.specifier.contains(releases[framework.name], prereleases=True)
        if not is_met and requirement not in request.requirements:
            return package, requirement
    return None
