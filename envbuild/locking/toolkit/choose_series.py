"""Rank the CUDA series that suit a solution's packages and the target, or refuse if none does."""

from collections.abc import Sequence

from msgspec import structs

from envbuild.compatibility.resolver import IncompatibleError, Resolution, require_toolkit
from envbuild.compatibility.toolkit import (
    ToolkitChoice,
    asks_for_toolkit,
    judge_toolkit,
    rank_toolkits,
)
from envbuild.locking.toolkit.cuda_needs import CudaNeeds
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, satisfies_specifier
from envbuild.model.request import Request
from envbuild.model.target import Machine, Target


def list_series_for(
    needs: Sequence[CudaNeeds], request: Request, target: Target, matrix: Matrix
) -> list[ToolkitChoice]:
    """Return the CUDA series that all of ``needs`` allow and the target runs, best first."""
    options = _list_allowed_series(needs, request, target.machines, matrix)
    if options or asks_for_toolkit(request) or any(each.is_compiled for each in needs):
        return options
    # CUDA's libraries have PTX, and so start on a GPU that is newer than they are.
    existing = _list_allowed_series(needs, request, (), matrix)
    if not existing:
        return []
    machines = [_without_newer_gpu(each, existing[0].cuda, matrix) for each in target.machines]
    return _list_allowed_series(needs, request, machines, matrix)


def refuse_needs(
    needs: Sequence[CudaNeeds], request: Request, target: Target, matrix: Matrix
) -> IncompatibleError:
    """Return the error that says why ``list_series_for`` found no series."""
    require_toolkit(request, target, matrix=matrix)
    culprits = [each for each in needs if not list_series_for([each], request, target, matrix)]
    culprits = culprits[:1] or [each for each in needs if each.majors or each.is_compiled]
    subject = " with ".join(map(str, culprits)) or "The request"
    existing = _list_allowed_series(culprits, request, (), matrix)
    if existing:
        verdicts = [
            judge_toolkit(each.cuda, each.cudnn, target.machines, matrix) for each in existing
        ]
        # The oldest series asks the least of the driver.
        closest = min(reversed(verdicts), key=lambda verdict: len(verdict.problems))
        wanted = _describe_series(existing)
        problems = [
            Problem(problem.cause, f"{subject} needs {wanted}. {problem.message}")
            for problem in closest.problems
        ]
    else:
        any_cuda = structs.replace(request, cuda=None, cudnn=None)
        existing = _list_allowed_series(culprits, any_cuda, (), matrix)
        message = f"No CUDA that envbuild can install suits {subject}."
        if existing:
            options = {"--cuda": request.cuda, "--cudnn": request.cudnn}
            given = " ".join(f"{flag} {value}" for flag, value in options.items() if value)
            message = f"{subject} needs {_describe_series(existing)}, which rules out {given}."
        problems = [Problem(Cause.NO_SUCH_BUILD, message)]
    return IncompatibleError(Resolution(False, None, tuple(problems), (), (), target))


def _list_allowed_series(
    needs: Sequence[CudaNeeds], request: Request, machines: Sequence[Machine], matrix: Matrix
) -> list[ToolkitChoice]:
    cudnn = next((each.cudnn for each in needs if each.cudnn), None)
    if cudnn and request.cudnn and request.cudnn.partition(".")[0] != cudnn:
        return []
    needs_nvcc = request.devel or any(each.is_compiled for each in needs)
    request = structs.replace(request, devel=needs_nvcc, cudnn=request.cudnn or cudnn)
    return [
        option
        for option in rank_toolkits(request, machines, matrix)
        if request.base or option.provider.origin != "base"
        if all(each.allows_major(option.cuda) for each in needs)
        if all(satisfies_specifier(option.cuda, each.nvcc or "") for each in needs)
    ]


def _without_newer_gpu(machine: Machine, cuda: str, matrix: Matrix) -> Machine:
    """Return only the machine's driver, if its GPU came out after the series ``cuda``."""
    architecture = matrix.architectures.get(machine.compute_capability or "")
    first_cuda = architecture.first_cuda if architecture else None
    if first_cuda and parse_version(first_cuda) > parse_version(cuda):
        return Machine(driver=machine.driver_or_newest(matrix))
    return machine


def _describe_series(options: Sequence[ToolkitChoice]) -> str:
    series = sorted((option.cuda for option in options), key=parse_version)
    text = f"CUDA {series[0]}" if len(series) == 1 else f"CUDA {series[0]} to {series[-1]}"
    cudnn = options[0].cudnn
    return f"{text} with cuDNN {parse_version(cudnn).major}" if cudnn else text
