"""Check that each framework, and the CUDA libraries it loads, has code for the target's GPUs."""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec import structs

from envbuild.compatibility import rules
from envbuild.compatibility.device_code import judge_device_code
from envbuild.compatibility.supported_targets import list_capabilities
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import sm_name
from envbuild.model.certificate import (
    Check,
    check_from_verdict,
    failed_check,
    passed_check,
    skipped_check,
)
from envbuild.model.gpu_binary import GpuBinary
from envbuild.model.stack import Stack, StackPart
from envbuild.model.target import Machine, Target
from envbuild.model.verdict import FITS, Verdict, combine_verdicts
from envbuild.nvidia import drivers
from envbuild.nvidia.kernels import kernel_coverage, parse_kernel
from envbuild.verification.audit.details import describe_coverage, join_first_few
from envbuild.verification.audit.device_code import read_binaries
from envbuild.verification.framework_info import FrameworkInfo, read_import_report
from envbuild.verification.observations import Observations

_ARCHITECTURE = re.compile(r"(sm|compute)_[0-9]{2,3}[af]?")


def check_framework_kernels(
    info: FrameworkInfo, stack: Stack, target: Target, observations: Observations, matrix: Matrix
) -> Check:
    """Check that a framework has kernels for every target GPU.

    Only its essential binaries are checked: the files that the compatibility matrix lists as
    holding the kernels that the framework cannot work without.
    """
    name = f"{info.name} kernels"
    report = read_import_report(info.name, observations)
    if report and report.cpu_only:
        return skipped_check(name, "it was built without CUDA")
    if observations[name].status != "passed":
        return observations[name].to_failed_check(name)
    binaries = find_framework_binaries(info, observations)
    for binary in binaries:
        if binary.error:
            return failed_check(name, Cause.LIBRARY_MISSING, f"{binary.file}: {binary.error}")
        if not binary.kernels:
            return failed_check(
                name, Cause.CPU_ONLY_BUILD, f"{binary.file} contains no GPU kernels"
            )
    verdict = combine_verdicts(
        _judge_framework_code(info, stack, observations, machine, matrix)
        for machine in target.machines
    )
    if binaries:
        architectures = _format_architectures(_common_architectures(binaries))
        return check_from_verdict(name, verdict, describe_coverage(target, architectures))
    if _compiles_all_kernels(info) or verdict.problems:
        return check_from_verdict(
            name, verdict, "it ships no kernels, and compiles them all at run time"
        )
    return skipped_check(name, "it is not known which binaries contain its kernels")


def check_library_kernels(
    frameworks: Sequence[FrameworkInfo], target: Target, observations: Observations, matrix: Matrix
) -> Iterator[Check]:
    """Check that NVIDIA's essential libraries, such as cuBLAS, have kernels for each target GPU.

    Only the copies that the frameworks load are checked. Yield nothing if they load none.
    """
    name = "library kernels"
    libraries = []
    for info in frameworks:
        for library in find_essential_libraries(info, observations, matrix):
            if library.error:
                yield failed_check(name, Cause.LIBRARY_MISSING, f"{library.path}: {library.error}")
                return
            libraries.append((library, info.cuda))
    if not libraries:
        return
    verdicts = []
    for machine in target.machines:
        verdicts += [
            judge_device_code(library, machine, cuda, matrix) for library, cuda in libraries
        ]
    files = join_first_few((library.file.partition(".so")[0] for library, _ in libraries), 8)
    yield check_from_verdict(name, combine_verdicts(verdicts), describe_coverage(target, files))


def check_compiler(
    info: FrameworkInfo, compile_capabilities: Sequence[str], observations: Observations
) -> Check:
    """Check that a framework's run-time compiler built a test kernel for each target GPU."""
    name = f"{info.name} compiler"
    report = read_import_report(info.name, observations)
    if report is None:
        return skipped_check(name, "the framework does not import")
    if report.cpu_only:
        return skipped_check(name, "it was built without CUDA")
    results = [
        observations[f"{info.name} compile {capability}"] for capability in compile_capabilities
    ]
    for result in results:
        if result.status != "passed":
            return result.to_failed_check(name, Cause.TOOLCHAIN)
    facts = results[0].facts
    detail = f"compiled a kernel for {', '.join(map(sm_name, compile_capabilities))}"
    if "compiler" in facts:
        detail = f"{facts['compiler']} {detail}"
    if "also" in facts:
        detail += f"; {facts['also']}"
    return passed_check(name, detail)


def check_known_faults(
    frameworks: Sequence[FrameworkInfo], target: Target, matrix: Matrix
) -> Iterator[Check]:
    """Yield a check if a framework's release has a known bug on one of the target's GPUs.

    The compatibility matrix lists these bugs in ``faults.csv``.
    """
    verdicts = []
    for info in frameworks:
        for machine in target.machines:
            verdicts.append(
                rules.judge_faults({info.name: info.version}, info.cuda, machine, matrix)
            )
    verdict = combine_verdicts(verdicts)
    if verdict != FITS:
        yield check_from_verdict("known faults", verdict, "")


def find_framework_binaries(info: FrameworkInfo, observations: Observations) -> list[GpuBinary]:
    """Return a framework's essential binaries: those that must have kernels for every target GPU.

    Some frameworks report which architectures they were compiled for. Each binary's list of
    architectures, ``kernels``, is then corrected to agree with that report.
    """
    # Without a lock, the scan is made before the release is known, with every release's patterns.
    binaries = [
        binary
        for binary in read_binaries(observations[f"{info.name} kernels"])
        if binary.pattern is None or binary.pattern in info.essential
    ]
    report = read_import_report(info.name, observations)
    compiled_for = list(filter(_ARCHITECTURE.fullmatch, report.compiled_for)) if report else []
    if not compiled_for:
        return binaries
    return [_restrict_to_own_code(binary, compiled_for) for binary in binaries]


def _restrict_to_own_code(binary: GpuBinary, compiled_for: Sequence[str]) -> GpuBinary:
    """Correct a binary's list of architectures, ``kernels``, to cover only the framework's code.

    ``compiled_for`` has the architectures that the framework says it was compiled for. The binary
    also contains NVIDIA's static libraries, which distort ``kernels`` in two ways.

    First, they add architectures that the framework's own code lacks. Those are removed. Second,
    they can make the framework's PTX too small a share of the file to be listed. That PTX is added.
    """
    architectures = []
    for name in binary.kernels:
        kernel = parse_kernel(name)
        own_coverage = kernel_coverage(compiled_for, "{}.{}".format(*kernel.capability))
        if own_coverage == "native" or (kernel.ptx and own_coverage == "ptx"):
            architectures.append(name)
    for name in compiled_for:
        if name in binary.targets and parse_kernel(name).ptx:
            architectures.append(name)
    return structs.replace(binary, kernels=tuple(dict.fromkeys(architectures)))


def find_essential_libraries(
    info: FrameworkInfo, observations: Observations, matrix: Matrix
) -> list[GpuBinary]:
    """Return the NVIDIA libraries that a framework loads and cannot work without."""
    report = read_import_report(info.name, observations)
    if report is None:
        return []
    return [
        binary for binary in report.binaries if matrix.find_library_role(binary.file) == "essential"
    ]


def judge_frameworks(
    stack: Stack,
    frameworks: Sequence[FrameworkInfo],
    observations: Observations,
    machine: Machine,
    matrix: Matrix,
) -> Verdict:
    """Judge whether the installed frameworks run on a machine.

    This covers the driver's version, the kernels of each framework and of the NVIDIA libraries that
    it needs, and known bugs.
    """
    verdicts = []
    cuda = drivers.nearest_known_cuda(stack.cuda, matrix)
    if cuda:
        verdicts.append(rules.judge_driver(cuda, machine, matrix))
    for info in frameworks:
        verdicts.append(_judge_framework_code(info, stack, observations, machine, matrix))
        verdicts.append(rules.judge_faults({info.name: info.version}, info.cuda, machine, matrix))
        for library in find_essential_libraries(info, observations, matrix):
            verdicts.append(judge_device_code(library, machine, info.cuda, matrix))
    return combine_verdicts(verdicts)


def are_kernels_known(info: FrameworkInfo, observations: Observations) -> bool:
    """Return whether the probes found enough to tell which GPUs a framework supports.

    They did if they could read all its essential binaries. For a framework that compiles all its
    kernels at run time, every test compilation must have passed instead.
    """
    if observations[f"{info.name} kernels"].status != "passed":
        return False
    binaries = find_framework_binaries(info, observations)
    if binaries:
        return not any(binary.error for binary in binaries)
    prefix = f"{info.name} compile "
    statuses = {
        result.status for name, result in observations.results.items() if name.startswith(prefix)
    }
    return _compiles_all_kernels(info) and statuses == {"passed"}


def find_matrix_contradictions(
    stack: Stack, frameworks: Sequence[FrameworkInfo], observations: Observations, matrix: Matrix
) -> list[str]:
    """Return a warning for each case where the compatibility matrix lists the wrong GPUs.

    The GPUs that the matrix lists for each framework, and for cuDNN, are compared with the kernels
    that were found in the installed binaries.
    """
    warnings = []
    for info in frameworks:
        warnings.append(_compare_kernels_with_matrix(info, observations, matrix))
        warnings.append(_compare_cudnn_with_matrix(info, stack, observations, matrix))
    return list(dict.fromkeys(filter(None, warnings)))


def _compare_kernels_with_matrix(
    info: FrameworkInfo, observations: Observations, matrix: Matrix
) -> str | None:
    binaries = find_framework_binaries(info, observations)
    build = info.build
    if not (build and build.kernels and binaries and all(binary.kernels for binary in binaries)):
        return None
    listed = build.kernels.split()
    actual = _common_architectures(binaries)
    if all(
        kernel_coverage(listed, capability) == kernel_coverage(actual, capability)
        for capability in list_capabilities(matrix)
    ):
        return None
    return (
        f"The matrix lists {build.kernels} for {info.name} {build.version}, and its "
        f"binaries contain {_format_architectures(actual)}. The binaries decide."
    )


def _compare_cudnn_with_matrix(
    info: FrameworkInfo, stack: Stack, observations: Observations, matrix: Matrix
) -> str | None:
    libraries = _find_cudnn_libraries(info, observations, matrix)
    if not (libraries and stack.cudnn and info.cuda):
        return None
    oldest_supported = None
    for capability in list_capabilities(matrix):
        if all(kernel_coverage(library.targets, capability) != "none" for library in libraries):
            oldest_supported = capability
            break
    row = rules.find_cudnn_release(stack.cudnn, info.cuda, matrix)
    if row is None or row.min_capability == oldest_supported:
        return None
    return (
        f"The matrix has cuDNN {stack.cudnn} start at capability {row.min_capability}, and its "
        f"binaries start at {oldest_supported or 'none that is known'}. The binaries decide."
    )


def _judge_framework_code(
    info: FrameworkInfo, stack: Stack, observations: Observations, machine: Machine, matrix: Matrix
) -> Verdict:
    """Judge whether a framework's GPU code runs on a machine.

    The kernels are read from the framework's binaries. The compatibility matrix supplies the limits
    that binaries do not show, such as which GPUs the run-time compiler supports.
    """
    cuda = info.cuda
    verdicts = []
    for binary in find_framework_binaries(info, observations):
        verdicts.append(judge_device_code(binary, machine, cuda, matrix, most=True))
    if cuda:
        if info.build:
            verdicts.append(
                rules.judge_capability_range(StackPart(info.framework, info.build), cuda, machine)
            )
        if info.framework.compiles_at_run_time:
            verdicts.append(rules.judge_compiler(info.name, cuda, machine, matrix))
        # A cuDNN that is linked statically, or that did not load, is looked up by its version.
        if not _find_cudnn_libraries(info, observations, matrix):
            verdicts.append(rules.judge_cudnn(stack.cudnn, cuda, machine, matrix))
    return combine_verdicts(verdicts)


def _compiles_all_kernels(info: FrameworkInfo) -> bool:
    return info.framework.compiles_at_run_time and not info.essential


def _find_cudnn_libraries(
    info: FrameworkInfo, observations: Observations, matrix: Matrix
) -> list[GpuBinary]:
    libraries = find_essential_libraries(info, observations, matrix)
    return [
        library
        for library in libraries
        if library.file.startswith("libcudnn") and not library.error
    ]


def _common_architectures(binaries: Sequence[GpuBinary]) -> set[str]:
    return set.intersection(*(set(binary.kernels) for binary in binaries))


def _format_architectures(architectures: Iterable[str]) -> str:
    return " ".join(sorted(architectures, key=parse_kernel))
