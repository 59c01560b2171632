"""The device code (GPU kernels) that the probes found in a binary, and whether it runs on a GPU."""

from msgspec import Struct, field

from envbuild.compatibility import rules
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version
from envbuild.model.target import Machine
from envbuild.model.verdict import Verdict
from envbuild.nvidia import drivers
from envbuild.nvidia.kernels import parse_kernel
from envbuild.verification.observations import JobResult


class GpuBinary(Struct, frozen=True):
    """A library or program with device code, or one that is too damaged to read."""

    file: str
    path: str = ""
    targets: tuple[str, ...] = ()
    """Every architecture, such as ``sm_75`` or ``compute_80``, for which it has any code."""
    kernels: tuple[str, ...] = ()
    """The architectures for which most of its code was compiled."""
    ptx: dict[str, str] = field(default_factory=dict)
    """The PTX language version, for each architecture that has PTX."""
    runtime: str | None = None
    """The first CUDA series with the runtime library that it links against."""
    error: str | None = None
    """Why it could not be read."""
    package: str | None = None
    pattern: str | None = None
    """Which of a framework's essential patterns matched it."""


class _BinaryScan(Struct):
    binaries: list[GpuBinary]


def read_binaries(result: JobResult) -> list[GpuBinary]:
    """Return the binaries that a scanning job reported, or none if the job did not pass."""
    if result.status != "passed":
        return []
    return result.parse_facts(_BinaryScan).binaries


def infer_cuda_series(binary: GpuBinary, matrix: Matrix) -> str | None:
    """Return the first series of the major CUDA release that built a binary, if that shows."""
    cuda = binary.runtime
    if not cuda and binary.ptx:
        newest = max(
            (drivers.find_cuda_for_ptx(language, matrix) for language in binary.ptx.values()),
            key=parse_version,
        )
        cuda = f"{parse_version(newest).major}.0"
    return drivers.nearest_known_cuda(cuda, matrix)


def is_placeholder(binary: GpuBinary, matrix: Matrix) -> bool:
    """Return whether an NVIDIA library's fat binary has only nvcc's default architecture.

    That says nothing about its kernels. cuFFT 11 lists only sm_52, and stores them elsewhere.
    """
    capabilities = {parse_kernel(name).capability for name in binary.targets}
    return matrix.find_library_role(binary.file) == "optional" and len(capabilities) == 1


def judge_device_code(
    binary: GpuBinary, machine: Machine, cuda: str | None, matrix: Matrix, *, most: bool = False
) -> Verdict:
    """Judge whether any of a binary's code runs on a machine, or with ``most``, most of it.

    NVIDIA's libraries have separate kernels for each GPU, so only "any" makes sense for them.
    ``cuda`` is the release assumed to have built the binary, unless its PTX version says otherwise.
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
