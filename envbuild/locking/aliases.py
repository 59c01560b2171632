"""Requirements on a framework under another of its names, such as ``onnxruntime<1.21``.

A lock holds one distribution of each framework, since they overwrite each other's files. The solver
leaves the others out, and with them the versions that packages require of them.
"""

from envbuild.compat.matrix import matrix
from envbuild.compat.overrides import Overrides
from envbuild.compat.request import Request
from envbuild.locking.choose import Choice
from envbuild.locking.overriding import active_requirements
from envbuild.locking.solver import Solver


def unmet_alias_requirements(choice: Choice, request: Request, solver: Solver) -> list[str]:
    """Return the packages' requirements on those names that the chosen frameworks do not meet."""
    query = choice.inputs.query()
    if not choice.inputs.packages or not solver.requires_excluded(query, choice.wheels):
        return []
    releases = {framework.name: build.version for framework, build in choice.candidate.parts}
    overridden = Overrides(request).given
    unmet = []
    for item in active_requirements(query, choice.wheels, solver.index):
        framework = matrix().framework_named(item.name)
        if item.name not in query.excluded or not framework or framework.name in overridden:
            continue
        requirement = f"{item.name}{item.specifier}"
        is_met = item.specifier.contains(releases[framework.name], prereleases=True)
        if not is_met and requirement not in request.requirements:
            unmet.append(requirement)
    return unmet
