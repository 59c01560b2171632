"""Choose a CUDA series for an image that has no framework to decide it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from envbuild.compatibility.cuda_providers import CudaProvider, choose_toolkit_provider
from envbuild.compatibility.rules import judge_stack
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import is_in_series, parse_version
from envbuild.model.request import Request
from envbuild.model.target import Machine
from envbuild.model.verdict import FITS, Verdict, combine_verdicts
from envbuild.nvidia.architectures import describe_needed_cuda
from envbuild.nvidia.forward_compatibility import choose_compat_driver, with_compat_driver


class ToolkitChoice(NamedTuple):
    """A CUDA series that runs on the target, and where an image gets it."""

    cuda: str
    provider: CudaProvider
    verdict: Verdict
    compat: str | None
    """The CUDA series of the forward-compatibility driver that the image needs, if any."""

    @property
    def cudnn(self) -> str | None:
        """The version of cuDNN, if the request asks for one."""
        return self.provider.cudnn


def asks_for_toolkit(request: Request) -> bool:
    """Return whether a request's options ask for CUDA itself. With conda packages, conda has it."""
    return bool(request.devel or ((request.cuda or request.cudnn) and not request.conda))


def rank_toolkits(
    request: Request, machines: Sequence[Machine], matrix: Matrix
) -> list[ToolkitChoice]:
    """Return the CUDA series that the request's options allow and the machines run, best first.

    The best is the newest series that the drivers support in full. If they run a series only by
    minor-version compatibility, the older it is the better. ``request.devel`` asks for nvcc too.
    """
    choices = []
    for cuda, row in matrix.toolkits.items():
        if not is_in_series(cuda, request.cuda):
            continue
        if request.as_of and row.released and row.released > f"{request.as_of:%Y-%m}":
            continue
        compat = choose_compat_driver(cuda, machines, matrix) if request.cuda_compat else None
        with_compat = with_compat_driver(machines, compat)
        provider = choose_toolkit_provider(cuda, request, with_compat, matrix)
        if provider is None:
            continue
        verdict = judge_toolkit(cuda, provider.cudnn, with_compat, matrix)
        if not verdict.problems:
            choices.append(ToolkitChoice(cuda, provider, verdict, compat))

    def preference(choice: ToolkitChoice) -> tuple[object, ...]:
        version = parse_version(choice.cuda)
        has_full_support = not choice.verdict.driver_warnings
        return (
            choice.provider.origin != "base",
            matrix.toolkits[choice.cuda].nvcc or not request.devel,
            choice.provider.origin == "wheels",
            has_full_support,
            version.major,
            version.minor if has_full_support else -version.minor,
        )

    return sorted(choices, key=preference, reverse=True)


def judge_toolkit(
    cuda: str, cudnn: str | None, machines: Iterable[Machine], matrix: Matrix
) -> Verdict:
    """Check that a CUDA series supports each machine's GPU, and that its driver runs the series."""
    verdicts = []
    for machine in machines:
        architecture = _judge_architecture(cuda, machine, matrix)
        verdicts.append(architecture)
        # A driver that is only assumed adds nothing to a complaint about the GPU.
        if machine.driver or not architecture.problems:
            verdicts.append(judge_stack([], cuda, cudnn, [machine], matrix))
    return combine_verdicts(verdicts)


def _judge_architecture(cuda: str, machine: Machine, matrix: Matrix) -> Verdict:
    needed = describe_needed_cuda(cuda, machine.compute_capability, matrix)
    if needed is None:
        return FITS
    message = f"CUDA {cuda} does not support the {machine.gpu_label}, which needs CUDA {needed}."
    return Verdict(problems=(Problem(Cause.ARCH_UNSUPPORTED, message),))
