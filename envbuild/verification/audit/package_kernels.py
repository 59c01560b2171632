"""Check that packages other than the frameworks have kernels for the target's GPUs.

The frameworks, and the NVIDIA libraries that they cannot work without, are checked in
``framework_kernels``.
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import structs

from envbuild.compatibility.device_code import is_placeholder, judge_binary, judge_package
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version
from envbuild.model.certificate import Check, check_from_verdict, passed_check, warning_check
from envbuild.model.gpu_binary import GpuBinary
from envbuild.model.target import Machine, Target
from envbuild.model.verdict import combine_verdicts
from envbuild.verification.audit.details import describe_coverage, join_first_few
from envbuild.verification.audit.device_code import read_binaries
from envbuild.verification.audit.framework_kernels import (
    find_essential_libraries,
    find_framework_binaries,
)
from envbuild.verification.audit.package_libraries import find_essential_needs
from envbuild.verification.audit.toolkit_libraries import find_toolkit_libraries
from envbuild.verification.inspected_stack import InspectedStack
from envbuild.verification.observations import Observations

_OTHER_KERNELS = "other kernels"


def find_gpu_packages(
    inspected: InspectedStack, observations: Observations
) -> dict[str, list[GpuBinary]]:
    """Map the name of each package that has GPU code, even a dependency, to its GPU binaries.

    The frameworks and CUDA's packages are left out. So are any copies of NVIDIA's libraries that a
    package contains.
    """
    matrix = inspected.matrix
    all_binaries = read_binaries(observations["binaries"])
    framework_paths = set()
    for info in inspected.frameworks:
        framework_paths |= {binary.path for binary in find_framework_binaries(info, observations)}
    # conda keeps a framework's binaries in a package of another name, such as libtorch.
    framework_packages = {
        binary.package for binary in all_binaries if binary.path in framework_paths
    }

    by_package: dict[str, list[GpuBinary]] = {}
    for binary in all_binaries:
        package = binary.package
        if (
            package is None
            or matrix.find_library_role(binary.file)
            or inspected.is_framework_or_cuda(package)
        ):
            continue
        is_exempt = package in framework_packages or matrix.is_optional(package, "kernels")
        if package in inspected.requested or not is_exempt:
            by_package.setdefault(package, []).append(binary)
    return {package: _make_names_unique(binaries) for package, binaries in by_package.items()}


def _make_names_unique(binaries: Sequence[GpuBinary]) -> list[GpuBinary]:
    """Rename binaries that share a file name to ``folder/name``, for clearer messages."""
    names = [binary.file for binary in binaries]
    renamed = []
    for binary in binaries:
        if names.count(binary.file) > 1:
            binary = structs.replace(binary, file="/".join(binary.path.split("/")[-2:]))
        renamed.append(binary)
    return renamed


def check_other_kernels(
    inspected: InspectedStack,
    gpu_packages: Mapping[str, Sequence[GpuBinary]],
    target: Target,
    observations: Observations,
) -> Iterator[Check]:
    """Check that each package in ``gpu_packages`` has kernels for the target's GPUs.

    Then check the remaining GPU binaries, which belong to none of those packages and are not
    essential to a framework. A problem in the remaining binaries is only a warning.
    """
    result = observations["binaries"]
    if result.status != "passed":
        yield result.to_failed_check(_OTHER_KERNELS)
        return
    cuda, matrix = inspected.stack.cuda, inspected.matrix
    covered: list[GpuBinary] = []
    for info in inspected.frameworks:
        covered += find_framework_binaries(info, observations)
        covered += find_essential_libraries(info, observations, matrix)
    covered += find_toolkit_libraries(inspected, observations)
    for package, binaries in gpu_packages.items():
        covered += [*binaries, *find_essential_needs(package, observations, matrix)]
        yield _check_package_kernels(
            package, inspected.versions.get(package), binaries, target, cuda, matrix
        )

    covered_paths = {binary.path for binary in covered}
    damaged = []
    optional = []
    for binary in read_binaries(result):
        if binary.path in covered_paths or is_placeholder(binary, matrix):
            continue
        if binary.error:
            damaged.append(f"{binary.path}: {binary.error}")
        else:
            optional.append(binary)
    if damaged:
        yield warning_check("damaged libraries", join_first_few(damaged), Cause.LIBRARY_MISSING)
    if optional:
        yield _check_optional_kernels(optional, target, cuda, matrix)


def _check_package_kernels(
    package: str,
    version: str | None,
    binaries: Sequence[GpuBinary],
    target: Target,
    cuda: str | None,
    matrix: Matrix,
) -> Check:
    name = f"{package} kernels"
    # Even with no target, a package whose binaries are all damaged must fail.
    machines = target.machines or (Machine(),)
    verdict = combine_verdicts(
        judge_package(package, version, binaries, machine, cuda, matrix) for machine in machines
    )
    cuda_majors = {parse_version(binary.runtime).major for binary in binaries if binary.runtime}
    if (
        cuda
        and cuda_majors
        and parse_version(cuda).major not in cuda_majors
        and not verdict.problems
    ):
        detail = f"it was built with CUDA {min(cuda_majors)}, and the stack has {cuda}."
        return warning_check(name, " ".join((detail, *verdict.warnings)), Cause.LIBRARY_CONFLICT)
    files = join_first_few(binary.file for binary in binaries)
    return check_from_verdict(name, verdict, describe_coverage(target, files))


def _check_optional_kernels(
    binaries: Sequence[GpuBinary], target: Target, cuda: str | None, matrix: Matrix
) -> Check:
    """Warn about binaries that do not run on the target.

    This is not a failure, because the user's program may never call them.
    """
    gap_by_gpu = {}
    for machine in target.machines:
        files = [
            binary.file
            for binary in binaries
            if judge_binary(binary, machine, cuda, matrix).problems
        ]
        if files:
            gpu = machine.gpu_label
            gap_by_gpu[gpu] = f"no code that runs on the {gpu} in {join_first_few(files)}"
    if gap_by_gpu:
        detail = f"{'; '.join(gap_by_gpu.values())}. This matters only to a program that calls them"
        return warning_check(_OTHER_KERNELS, detail, Cause.ARCH_UNSUPPORTED)
    count = "1 more library" if len(binaries) == 1 else f"{len(binaries)} more libraries"
    if not target.capabilities:
        return passed_check(_OTHER_KERNELS, f"{count} with kernels")
    return passed_check(_OTHER_KERNELS, describe_coverage(target, count))
