"""Find the GPUs and drivers that a stack with GPU packages runs on."""

from collections.abc import Sequence

from envbuild.compatibility.package_search import PackageSearch, PackageStack
from envbuild.compatibility.rules import judge_machine
from envbuild.compatibility.supported_targets import find_supported_targets, list_capabilities
from envbuild.matrix.versions import parse_version
from envbuild.model.target import Machine, SupportedTargets
from envbuild.nvidia.drivers import find_oldest_driver


def list_package_capabilities(search: PackageSearch, stack: PackageStack) -> tuple[str, ...]:
    """Return the compute capabilities that a stack runs on with the newest driver."""
    candidate, matrix = stack.candidate, search.matrix
    served = find_supported_targets(candidate.parts, candidate.cuda, candidate.cudnn, matrix)
    return tuple(
        capability
        for capability in (served.compute_capabilities if served else list_capabilities(matrix))
        if not search.judge(stack.choice, [Machine(None, capability)], candidate.cuda).problems
    )


def find_package_targets(
    search: PackageSearch, stack: PackageStack, machines: Sequence[Machine]
) -> SupportedTargets | None:
    """Return the GPUs and drivers that a stack runs on, or None if its CUDA is not known.

    A package may have only PTX for some GPUs, and these need a newer driver than the others. So
    ``min_driver`` is for the GPUs of ``machines``, and ``full_driver`` for all that are served.
    """
    matrix = search.matrix
    if stack.cuda is None:
        return None
    capabilities = list_package_capabilities(search, stack)
    drivers = {find_oldest_driver(cuda, matrix) for cuda in matrix.toolkits}
    drivers |= {row.linux for row in matrix.toolkits.values()}

    def find_driver(oldest: str, needed_for: Sequence[str | None]) -> str:
        for driver in sorted(drivers, key=parse_version):
            if parse_version(driver) < parse_version(oldest):
                continue
            tried = [Machine(None, capability, driver) for capability in needed_for]
            # A driver that does not know a GPU says nothing about the packages.
            tried = [machine for machine in tried if not judge_machine(machine, matrix).problems]
            tried = tried or [Machine(driver=driver)]
            if not search.judge(stack.choice, tried, stack.candidate.cuda).problems:
                return driver
        return oldest

    own_capabilities = [machine.compute_capability for machine in machines]
    return SupportedTargets(
        capabilities,
        min_driver=find_driver(find_oldest_driver(stack.cuda, matrix), own_capabilities),
        full_driver=find_driver(matrix.toolkits[stack.cuda].linux, capabilities),
    )
