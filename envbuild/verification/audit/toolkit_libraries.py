"""Check the CUDA libraries of an image that has the toolkit, and no package that uses it."""

from collections.abc import Iterator

from msgspec import Struct

from envbuild.compatibility.device_code import judge_binary
from envbuild.matrix.causes import Cause
from envbuild.model.certificate import Check, check_from_verdict, failed_check, passed_check
from envbuild.model.gpu_binary import GpuBinary
from envbuild.model.target import Target
from envbuild.model.verdict import combine_verdicts
from envbuild.verification.audit.details import describe_coverage, join_first_few
from envbuild.verification.audit.device_code import read_binaries
from envbuild.verification.framework_info import LoadedLibrary
from envbuild.verification.inspected_stack import InspectedStack
from envbuild.verification.observations import Observations


class _ToolkitReport(Struct):
    libraries: list[LoadedLibrary]


def find_toolkit_libraries(
    inspected: InspectedStack, observations: Observations
) -> list[GpuBinary]:
    """Return a toolkit image's essential libraries, such as cuBLAS. Any other image has none."""
    if not inspected.is_toolkit_only:
        return []
    return [
        binary
        for binary in read_binaries(observations["binaries"])
        if inspected.matrix.find_library_role(binary.file) == "essential"
    ]


def check_toolkit_libraries(
    inspected: InspectedStack, target: Target, observations: Observations
) -> Iterator[Check]:
    """Check that the locked CUDA libraries load, and that the essential ones run on the target."""
    if inspected.lock:
        yield _check_libraries_load(observations)
    libraries = find_toolkit_libraries(inspected, observations)
    if not libraries:
        return
    verdict = combine_verdicts(
        judge_binary(library, machine, inspected.stack.cuda, inspected.matrix)
        for machine in target.machines
        for library in libraries
    )
    files = join_first_few(library.file.partition(".so")[0] for library in libraries)
    yield check_from_verdict("library kernels", verdict, describe_coverage(target, files))


def _check_libraries_load(observations: Observations) -> Check:
    name = "CUDA libraries"
    result = observations["toolkit libraries"]
    if result.status != "passed":
        return result.to_failed_check(name)
    libraries = result.parse_facts(_ToolkitReport).libraries
    for library in libraries:
        if library.error:
            return failed_check(name, Cause.LIBRARY_MISSING, library.error)
    if not libraries:
        return failed_check(name, Cause.LIBRARY_MISSING, "none of CUDA's libraries is installed")
    return passed_check(name, f"{join_first_few((each.name for each in libraries), 10)} load")
