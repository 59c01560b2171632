"""Requirements on a framework under another of its names, such as ``onnxruntime<1.21``.

A lock holds one distribution of each framework, since they overwrite each other's files. The solver
leaves the others out, and with them the versions that packages require of them.
"""

from collections.abc import Callable
from contextlib import suppress

from msgspec import structs

from envbuild.compatibility.overrides import Overrides
from envbuild.compatibility.resolver import IncompatibleError
from envbuild.locking.dependency_overrides import active_requirements
from envbuild.locking.solvers.query import ConflictError
from envbuild.locking.solvers.solver import Solver
from envbuild.locking.stack_choice import Choice
from envbuild.matrix.tables import GLOBAL
from envbuild.model.request import Request

# Each step is a whole search for a stack.
_MAX_STEPS = 12


def choose_with_aliases(
    request: Request, solver: Solver, choose: Callable[[Request], Choice]
) -> Choice:
    """Choose so that those requirements hold: move the framework, or else the package."""
    choice = choose(request)
    reasons: list[str] = []
    for _ in range(_MAX_STEPS):
        unmet = _first_unmet(choice, request, solver)
        if unmet is None:
            return choice._replace(
                notes=choice.notes + [f"{r}, so it is passed over." for r in reasons]
            )
        package, requirement = unmet
        release = choice.wheels[package].version
        with suppress(ConflictError, IncompatibleError):
            wider = structs.replace(request, requirements=(*request.requirements, requirement))
            choice, request = choose(wider), wider
            continue
        reasons.append(f"{package} {release} needs {requirement}, which no stack here meets")
        constraints = (*request.constraints, f"{package}!={release}")
        request = structs.replace(request, constraints=constraints)
        try:
            choice = choose(request)
        except ConflictError:
            break
    raise ConflictError(
        f"The requirements cannot be met: {reasons[0] if reasons else 'the search took too long'}.",
        "Name a release of the framework with --override, which sets that requirement aside.",
    )


def _first_unmet(choice: Choice, request: Request, solver: Solver) -> tuple[str, str] | None:
    """Return a package and its requirement on such a name, if the chosen framework fails it."""
    query = choice.inputs.query()
    if not choice.inputs.packages or not solver.requires_excluded(query, choice.wheels):
        return None
    releases = {framework.name: build.version for framework, build in choice.candidate.parts}
    overridden = Overrides(request).given
    for package, item in active_requirements(query, choice.wheels, solver.index):
        framework = GLOBAL.framework_named(item.name)
        if item.name not in query.excluded or not framework or framework.name in overridden:
            continue
        requirement = f"{item.name}{item.specifier}"
        is_met = item.specifier.contains(releases[framework.name], prereleases=True)
        if package and not is_met and requirement not in request.requirements:
            return package, requirement
    return None
