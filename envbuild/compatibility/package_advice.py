"""Find the release of a GPU package to use in place of one that fails on a machine."""

from envbuild.compatibility.package_search import PackageSearch
from envbuild.compatibility.requested_packages import find_tracked_package
from envbuild.compatibility.suggested_command import suggest_make_command
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version
from envbuild.model.request import Request
from envbuild.model.stack import Stack
from envbuild.model.target import Machine, Target


def find_nearest_release(
    distribution: str, version: str | None, machine: Machine, matrix: Matrix, *, vendor: bool = True
) -> Stack | None:
    """Return the stack with the package's release nearest to ``version`` that runs on a machine.

    That is ``version`` itself if it runs with another framework build or CUDA. If ``version`` is
    None, return the newest release that runs. Return None if none does, or the package is unknown.
    """
    package = find_tracked_package(distribution, matrix)
    if package is None:
        return None
    extra = f"[{package.extras[0]}]" if package.extras and version else ""
    near = {package.name: parse_version(version.partition("+")[0]) if version else None}
    request = Request((package.name + extra,))
    best = PackageSearch(request, vendor=vendor, matrix=matrix, near=near).find_best([machine])
    return best.stack() if best else None


def suggest_package_command(
    distribution: str, version: str | None, machine: Machine, matrix: Matrix, *, vendor: bool = True
) -> str | None:
    """Return the ``envbuild make`` command for the result of ``find_nearest_release``."""
    stack = find_nearest_release(distribution, version, machine, matrix, vendor=vendor)
    if stack is None:
        return None
    package = matrix.packages[matrix.plain_name(distribution)]
    extra = f"[{package.extras[0]}]" if package.extras and version else ""
    target = Target.from_machines([machine] if machine.gpu or machine.driver else [], "given")
    request = Request((package.name + extra,))
    return suggest_make_command(stack, request, target, vendor, matrix=matrix)
