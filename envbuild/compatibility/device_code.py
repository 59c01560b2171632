"""Judge whether the kernels (device code) in a library or program can run on a given GPU."""

from collections.abc import Sequence

from envbuild.compatibility import rules
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version
from envbuild.model.gpu_binary import GpuBinary
from envbuild.model.target import Machine
from envbuild.model.verdict import FITS, Verdict, combine_verdicts
from envbuild.nvidia import drivers
from envbuild.nvidia.kernels import parse_kernel


def infer_cuda_series(binary: GpuBinary, matrix: Matrix) -> str | None:
    """Estimate which CUDA built a binary, from the libcudart that it needs or its PTX version.

    These clues usually show only the major release, so a binary built with any CUDA 12 gives
    ``12.0``. Return None if the binary has neither clue.
    """
    cuda = binary.runtime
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
    """Fail a package if none of its binaries runs on a machine, and warn if only some do."""
    if not binaries:
        return FITS
    verdicts = [judge_binary(binary, machine, cuda, matrix) for binary in binaries]
    problems = [problem for verdict in verdicts for problem in verdict.problems]
    if len(problems) == len(binaries):
        # If a newer driver would make one binary run, report that, since it is the easiest fix.
        easiest = min(problems, key=lambda problem: problem.cause is not Cause.PTX_TOO_NEW)
        return Verdict((Problem(easiest.cause, f"{package}: {easiest.message}"),))
    incomplete = []
    for binary, verdict in zip(binaries, verdicts, strict=True):
        if binary.kernels and not verdict.problems:
            verdict = judge_device_code(binary, machine, cuda, matrix, most=True)
        if verdict.problems:
            incomplete.append(binary.file)
    if incomplete:
        files = ", ".join(incomplete[:4])
        text = f"Only a part of {package} runs on the {machine.gpu_label}: not {files}."
        return Verdict(ptx_warnings=(text,))
    return combine_verdicts(verdicts)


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
