"""Judge whether the kernels (device code) in a library or program can run on a given GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from envbuild.compatibility import rules
from envbuild.compatibility.binary_coverage import (
    find_deciding_targets,
    group_variants,
    predates_gpu,
)
from envbuild.compatibility.package_limits import (
    find_binary_role,
    judge_limits,
    select_loaded_binaries,
)
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, satisfies_specifier
from envbuild.model.gpu_binary import GpuBinary
from envbuild.model.target import Machine
from envbuild.model.verdict import FITS, Verdict, combine_verdicts
from envbuild.nvidia import drivers, forward_compatibility
from envbuild.nvidia.kernels import kernel_coverage, parse_kernel

# The nvcc manual on --compress-mode: older drivers cannot read kernels that are compressed so.
_FIRST_ZSTD_CUDA = "12.4"
_DRIVER_CAUSES = (Cause.PTX_TOO_NEW, Cause.DRIVER_TOO_OLD)
# These are shares of the total size of a package's GPU binaries.
_MIN_DECIDING_SHARE = 0.1
_MAIN_BINARY_SHARE = 0.5
_NEARLY_ALL_SHARE = 0.9
_MAX_LISTED_FILES = 4


def infer_cuda_series(binary: GpuBinary, matrix: Matrix) -> str | None:
    """Estimate which CUDA built a binary, from the libcudart that it needs or its code's headers.

    Only the major release limits the driver, so a binary built with any CUDA 12 gives ``12.0``.
    Return None if the binary has no clue.
    """
    cuda = binary.runtime
    if not cuda and binary.compiler:
        cuda = f"{parse_version(binary.compiler).major}.0"
    if not cuda and binary.ptx:
        newest = max(
            (drivers.find_cuda_for_ptx(language, matrix) for language in binary.ptx.values()),
            key=parse_version,
        )
        cuda = f"{parse_version(newest).major}.0"
    return drivers.nearest_known_cuda(cuda, matrix)


def is_placeholder(binary: GpuBinary, matrix: Matrix) -> bool:
    """Return whether the GPU architecture that a binary lists is meaningless, and can be ignored.

    This is so for an optional NVIDIA library that lists just one architecture. That architecture is
    only nvcc's default, and does not show which GPUs the library supports. For example, cuFFT 11
    lists only sm_52, and stores its real kernels outside its fat binary.
    """
    capabilities = {parse_kernel(name).capability for name in binary.targets}
    return matrix.find_library_role(binary.file) == "optional" and len(capabilities) == 1


def judge_device_code(
    binary: GpuBinary, machine: Machine, cuda: str | None, matrix: Matrix, *, most: bool = False
) -> Verdict:
    """Judge whether a binary has GPU code that runs on a machine.

    By default, it is enough that some of the binary's code runs on the machine's GPU. That suits
    NVIDIA's libraries, which have separate kernels for each GPU. If ``most`` is True, most of the
    binary's code must run on that GPU.

    ``cuda`` is the CUDA release that is assumed to have built the binary, unless the binary's PTX
    version shows another release.
    """
    architectures = binary.kernels if most else binary.targets
    capability = machine.compute_capability
    usable_ptx = []
    for name in binary.ptx:
        if capability and name in architectures and parse_kernel(name).runs_on(capability):
            usable_ptx.append(name)
    if usable_ptx:
        # The driver compiles the PTX that is nearest to the GPU.
        nearest = max(usable_ptx, key=parse_kernel)
        cuda = drivers.find_cuda_for_ptx(binary.ptx[nearest], matrix)
    cuda = drivers.nearest_known_cuda(cuda, matrix) or list(matrix.toolkits)[-1]
    return rules.judge_kernels(binary.file, architectures, cuda, machine, matrix)


def judge_binary(binary: GpuBinary, machine: Machine, cuda: str | None, matrix: Matrix) -> Verdict:
    """Judge whether a binary is readable, has code for the GPU, and works with the driver."""
    if binary.error:
        return Verdict((Problem(Cause.LIBRARY_MISSING, f"{binary.file}: {binary.error}"),))
    verdict = judge_device_code(binary, machine, cuda, matrix)
    if any(problem.cause is Cause.ARCH_UNSUPPORTED for problem in verdict.problems):
        return verdict
    # The driver check covers only the framework's CUDA, and this binary may need a newer one.
    built_with = infer_cuda_series(binary, matrix)
    if built_with and (cuda is None or parse_version(built_with) > parse_version(cuda)):
        driver_problems = rules.judge_driver(built_with, machine, matrix).problems
        if driver_problems:
            first = driver_problems[0]
            return Verdict((Problem(first.cause, f"{binary.file}: {first.message}"),))
    return verdict


def judge_package(
    package: str,
    version: str | None,
    binaries: Sequence[GpuBinary],
    machine: Machine,
    cuda: str | None,
    matrix: Matrix,
) -> Verdict:
    """Judge whether a package runs on a machine, by its binaries and by the matrix's limits.

    The lock step, the audit and ``resolve`` all use this function. ``cuda`` is the image's CUDA
    series, if it has one.
    """
    limits = judge_limits(package, version, machine, cuda, matrix) if version else FITS
    # Copies of NVIDIA's libraries say nothing about the package's own code.
    own = [binary for binary in binaries if not matrix.find_library_role(binary.file)]
    if limits.problems or not own:
        return limits
    loaded = select_loaded_binaries(package, version, own, cuda, matrix) if version else own
    if isinstance(loaded, Problem):
        return Verdict((loaded,))

    parts = []
    for variants in group_variants(loaded, cuda):
        judged = [(_judge_own_binary(binary, machine, cuda, matrix), binary) for binary in variants]
        verdict, binary = min(judged, key=lambda pair: _rank_verdict(pair[0]))
        role = find_binary_role(package, version, binary.file, machine, matrix) if version else None
        parts.append(_Part(binary, role, verdict))

    problem = _find_deciding_problem([part for part in parts if part.role != "optional"], machine)
    if problem:
        label = f"{package} {version}" if version else package
        message = f"{label}: {problem.message}"
        if matrix.is_optional(package, "kernels"):
            return combine_verdicts([limits, Verdict(ptx_warnings=(message,))])
        return Verdict((Problem(problem.cause, message),))
    return combine_verdicts([limits, _collect_warnings(package, parts, machine)])


class _Part(NamedTuple):
    """One of a package's binaries, what the matrix says of it, and whether it runs."""

    binary: GpuBinary
    role: str | None
    verdict: Verdict


def _judge_own_binary(
    binary: GpuBinary, machine: Machine, cuda: str | None, matrix: Matrix
) -> Verdict:
    """Judge a package's binary by its general code, and not by a stray kernel for the GPU."""
    capability = machine.compute_capability
    if capability and not binary.error:
        binary = structs.replace(binary, targets=find_deciding_targets(binary, capability))
    verdict = judge_binary(binary, machine, cuda, matrix)
    if verdict.problems or binary.error:
        return verdict

    built_with = binary.compiler or infer_cuda_series(binary, matrix)
    fault = _find_cuda_fault(binary.file, built_with, machine, matrix)
    if fault:
        return Verdict((fault,))
    if binary.zstd and not _supports_fully(_FIRST_ZSTD_CUDA, machine, matrix):
        message = (
            f"{binary.file} has compressed kernels that driver {machine.driver_or_newest(matrix)} "
            f"cannot load: that takes {matrix.toolkits[_FIRST_ZSTD_CUDA].linux} or newer."
        )
        return Verdict((Problem(Cause.DRIVER_TOO_OLD, message),))
    return verdict


def _find_cuda_fault(
    file: str, cuda: str | None, machine: Machine, matrix: Matrix
) -> Problem | None:
    """Return a known fault that all code from this CUDA series has on the machine's GPU."""
    capability = machine.compute_capability
    if cuda is None or capability is None:
        return None
    for fault in matrix.faults:
        if (
            fault.cause
            and fault.framework is None
            and satisfies_specifier(cuda, fault.cuda)
            and satisfies_specifier(capability, fault.capabilities)
        ):
            built = f"{file} was built with CUDA {cuda}, which fails on the {machine.gpu_label}"
            return Problem(fault.cause, f"{built}: {fault.symptom}.")
    return None


def _supports_fully(cuda: str, machine: Machine, matrix: Matrix) -> bool:
    if drivers.cuda_support_level(machine.driver_or_newest(matrix), cuda, matrix) == "full":
        return True
    return forward_compatibility.runs_with_compat_driver(machine, cuda, matrix)


def _rank_verdict(verdict: Verdict) -> tuple[bool, bool, bool]:
    """Rank verdicts from the best. A problem that a newer driver would fix is the easiest."""
    causes = {problem.cause for problem in verdict.problems}
    return bool(causes), causes.isdisjoint(_DRIVER_CAUSES), bool(verdict.warnings)


def _find_deciding_problem(parts: Sequence[_Part], machine: Machine) -> Problem | None:
    """Return the problem that keeps a package from working, if its binaries show one.

    A binary that needs a newer GPU does not decide alone. Packages check the GPU before they call
    such a binary, and take a general path otherwise.
    """
    failing = [part for part in parts if part.verdict.problems]
    failing.sort(key=lambda part: (_rank_verdict(part.verdict), -part.binary.size))
    if failing and len(failing) == len(parts):
        # The binary that supports the oldest GPUs shows best what the package is built for.
        best = min(
            failing, key=lambda part: (_rank_verdict(part.verdict), _oldest_gpu(part.binary))
        )
        return best.verdict.problems[0]

    total_size = sum(part.binary.size or 1 for part in parts)
    too_new = [part for part in failing if part.verdict.problems[0].cause is Cause.DRIVER_TOO_OLD]
    if sum(part.binary.size or 1 for part in too_new) > _NEARLY_ALL_SHARE * total_size:
        return too_new[0].verdict.problems[0]
    for part in failing:
        problem = part.verdict.problems[0]
        share = (part.binary.size or 1) / total_size
        if part.role == "essential":
            return problem
        # The package finds that it has code for the GPU, and nothing checks the driver.
        if problem.cause is Cause.PTX_TOO_NEW and share >= _MIN_DECIDING_SHARE:
            return problem
        # Nor does anything check for a GPU that is newer than the package's general code.
        if share > _MAIN_BINARY_SHARE and predates_gpu(part.binary, machine.compute_capability):
            return problem
    return None


def _oldest_gpu(binary: GpuBinary) -> tuple[int, int]:
    return min((parse_kernel(name).capability for name in binary.kernels), default=(99, 0))


def _collect_warnings(package: str, parts: Sequence[_Part], machine: Machine) -> Verdict:
    capability = machine.compute_capability
    incomplete = []
    for binary, role, verdict in parts:
        lacks_most = False
        if capability and binary.kernels:
            lacks_most = kernel_coverage(binary.kernels, capability) == "none"
        # The first kernels of a library may be fast paths, as torch's are.
        if role != "optional" and not binary.partial and (verdict.problems or lacks_most):
            incomplete.append(binary.file)
    if not incomplete:
        return combine_verdicts(part.verdict for part in parts if not part.verdict.problems)
    incomplete = list(dict.fromkeys(incomplete))
    files = ", ".join(incomplete[:_MAX_LISTED_FILES])
    if len(incomplete) > _MAX_LISTED_FILES:
        files += f" and {len(incomplete) - _MAX_LISTED_FILES} more"
    text = f"Only a part of {package} runs on the {machine.gpu_label}: not {files}."
    return Verdict(ptx_warnings=(text,))


def find_oldest_cuda(binaries: Sequence[GpuBinary], matrix: Matrix) -> str | None:
    """Return the oldest CUDA release that built any of these binaries.

    Return None if the release cannot be inferred for one or more of them.
    """
    cudas = []
    for binary in binaries:
        cuda = infer_cuda_series(binary, matrix)
        if cuda is None:
            return None
        cudas.append(cuda)
    return min(cudas, key=parse_version)
