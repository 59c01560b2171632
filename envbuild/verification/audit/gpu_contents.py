"""Combine what the packages' names and their binaries show about the GPU code in an image."""

from typing import NamedTuple

from envbuild.compatibility.device_code import judge_binary, judge_package
from envbuild.model.gpu_binary import GpuBinary
from envbuild.model.target import Machine
from envbuild.model.verdict import Verdict, combine_verdicts
from envbuild.verification.audit.package_builds import is_cpu_build, judge_without_binaries
from envbuild.verification.audit.package_kernels import find_gpu_packages
from envbuild.verification.audit.package_libraries import judge_needed_libraries
from envbuild.verification.audit.toolkit_libraries import find_toolkit_libraries
from envbuild.verification.inspected_stack import InspectedStack
from envbuild.verification.observations import Observations
from envbuild.verification.package_info import PackageInfo


class GpuContents(NamedTuple):
    """The GPU packages of an image, apart from its frameworks."""

    packages: list[PackageInfo]
    """Every package that can use a GPU, whether its name or its binaries show that."""
    binaries: dict[str, list[GpuBinary]]
    """The binaries with kernels, by package."""
    cpu_builds: list[PackageInfo]
    """The known GPU packages that were built without CUDA. They are not in ``packages``."""


def find_gpu_contents(inspected: InspectedStack, observations: Observations) -> GpuContents:
    """Return the GPU packages that the probes found."""
    contents = GpuContents([], find_gpu_packages(inspected, observations), [])
    for package in inspected.packages:
        if is_cpu_build(package, inspected, contents.binaries, observations):
            contents.cpu_builds.append(package)
        else:
            contents.packages.append(package)
    known = {package.name for package in inspected.packages}
    for name in contents.binaries:
        if name not in known:
            version = inspected.versions.get(name, "")
            contents.packages.append(PackageInfo(name, version, name in inspected.requested, None))
    return contents


def judge_gpu_contents(
    contents: GpuContents, machine: Machine, inspected: InspectedStack, observations: Observations
) -> Verdict:
    """Judge whether every GPU package, and each library that it needs, runs on a machine."""
    cuda, matrix = inspected.stack.cuda, inspected.matrix
    verdicts = []
    for package in contents.packages:
        if package.name in inspected.dispensable:
            continue
        binaries = contents.binaries.get(package.name)
        if binaries:
            version = package.version or None
            verdicts.append(judge_package(package.name, version, binaries, machine, cuda, matrix))
        else:
            verdicts.append(judge_without_binaries(package, machine, inspected))
        verdicts.append(judge_needed_libraries(package.name, machine, inspected, observations))
    for library in find_toolkit_libraries(inspected, observations):
        verdicts.append(judge_binary(library, machine, cuda, matrix))
    return combine_verdicts(verdicts)
