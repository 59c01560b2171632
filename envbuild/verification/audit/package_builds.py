"""Check what a GPU package's kernels do not show: its build, its limits and its compiler."""

from collections.abc import Iterator, Mapping, Sequence

from envbuild.compatibility import rules
from envbuild.compatibility.package_limits import judge_limits
from envbuild.matrix.causes import Cause
from envbuild.matrix.versions import sm_name
from envbuild.model.certificate import (
    Check,
    check_from_verdict,
    failed_check,
    passed_check,
    warning_check,
)
from envbuild.model.gpu_binary import GpuBinary
from envbuild.model.lock import BuildRecipe
from envbuild.model.target import Machine, Target
from envbuild.model.verdict import FITS, Verdict, combine_verdicts
from envbuild.verification.inspected_stack import InspectedStack
from envbuild.verification.observations import Observations
from envbuild.verification.package_info import PackageInfo

CAPABILITY_WITHOUT_TARGET = "7.5"


def list_compile_capabilities(target: Target) -> Sequence[str]:
    """Return the compute capabilities for which the packages' compilers are tested."""
    return target.capabilities or [CAPABILITY_WITHOUT_TARGET]


def is_cpu_build(
    package: PackageInfo,
    inspected: InspectedStack,
    gpu_binaries: Mapping[str, Sequence[GpuBinary]],
    observations: Observations,
) -> bool:
    """Return whether a package was built without CUDA, by its own report or by its binaries.

    ``gpu_binaries`` has the binaries with kernels, by package.
    """
    if package.reports_cpu_build(observations):
        return True
    row = inspected.matrix.package_named(package.name)
    if row is None or package.name in gpu_binaries or observations["binaries"].status != "passed":
        return False
    # conda keeps a package's binaries in another package, as llama.cpp has llama-cpp-python's.
    if package.name in inspected.conda_packages or "kernels" in row.optional:
        return False
    # A local version, as in 0.9.0+cpu, has no row of its own.
    release = inspected.matrix.find_release(package.name, package.version.partition("+")[0])
    return row.kernels == "source" or bool(release and release.binaries)


def check_cpu_build(package: PackageInfo, inspected: InspectedStack, target: Target) -> Check:
    """Fail a package that was built without CUDA, if the user asked for it on a GPU."""
    name = f"{package.name} build"
    detail = f"{package.name} {package.version} was built without CUDA, and would not use a GPU"
    recipe = inspected.lock.recipes.get(package.name) if inspected.lock else None
    is_deliberate = recipe is not None and _has_cuda_turned_off(recipe)
    if package.is_requested and target.machines and not is_deliberate:
        return failed_check(name, Cause.CPU_ONLY_BUILD, detail)
    return warning_check(name, detail, Cause.CPU_ONLY_BUILD)


def _has_cuda_turned_off(recipe: BuildRecipe) -> bool:
    """Return whether the user's ``--build-env`` asked for a build without CUDA."""
    if recipe.variables.get("FORCE_CUDA") == "0":
        return True
    # The lock step has read CMAKE_ARGS, and expects kernels unless they turn CUDA off.
    return "CMAKE_ARGS" in recipe.variables and recipe.cuda is None


def judge_without_binaries(
    package: PackageInfo, machine: Machine, inspected: InspectedStack
) -> Verdict:
    """Judge a package that ships no kernels by the compatibility matrix."""
    cuda, matrix = inspected.stack.cuda, inspected.matrix
    if not package.is_toolkit:
        return judge_limits(package.name, package.version, machine, cuda, matrix)
    if cuda is None:
        return FITS
    return rules.judge_compiler(f"{package.name} (CUDA {cuda})", cuda, machine, matrix)


def check_package_support(
    package: PackageInfo,
    inspected: InspectedStack,
    target: Target,
    observations: Observations,
    *,
    has_binaries: bool,
) -> Iterator[Check]:
    """Check a package against its limits in the matrix, and check its run-time compiler.

    If it has binaries, the limits are a part of its check ``NAME kernels`` instead.
    """
    if not has_binaries:
        verdict = combine_verdicts(
            judge_without_binaries(package, machine, inspected) for machine in target.machines
        )
        if verdict != FITS:
            yield check_from_verdict(f"{package.name} support", verdict, "")
        if verdict.problems:
            # The compiler would only fail for the same reason.
            return
    if package.workload and package.workload.compiles:
        yield _check_compiler(package.name, package.workload.name, target, observations)


def _check_compiler(package: str, job: str, target: Target, observations: Observations) -> Check:
    name = f"{package} compiler"
    capabilities = list_compile_capabilities(target)
    for capability in capabilities:
        result = observations[f"{job} compile {capability}"]
        if result.status == "skipped":
            return warning_check(name, f"it was not tested: {result.detail}")
        if result.status != "passed":
            return result.to_failed_check(name, Cause.TOOLCHAIN, on_cpu=True)
    return passed_check(name, f"compiled a kernel for {', '.join(map(sm_name, capabilities))}")
