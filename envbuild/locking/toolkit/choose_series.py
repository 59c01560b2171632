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
from envbuild.locking.solvers.interface import ChosenFiles
from envbuild.locking.toolkit.cuda_needs import CudaNeeds
from envbuild.locking.toolkit.library_wheels import find_solved_series
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, satisfies_specifier
from envbuild.model.request import Request
from envbuild.model.target import Machine, Target


def rank_series(
    needs: Sequence[CudaNeeds],
    files: ChosenFiles,
    request: Request,
    target: Target,
    matrix: Matrix,
    previous: str | None,
) -> list[ToolkitChoice]:
    """Return the series that an image without a framework may have, best first.

    The series of the ``previous`` lock is preferred, and then that of the NVIDIA wheels in
    ``files``. Raise ``IncompatibleError`` if no series fits.
    """
    required = [each for each in needs if each.is_certain]
    solved_series = find_solved_series(files, matrix)
    if solved_series:
        # The packages depend on NVIDIA's wheels, whose names are for one major version.
        major = parse_version(solved_series).major
        required = [each for each in required if each.allows_major(solved_series)]
        wheel = next(r.wheel for r in matrix.cuda_wheels if r.cuda == major and r.wheel in files)
        owner = required[0] if required else CudaNeeds(wheel, files[wheel].version, frozenset())
        required = [owner._replace(majors=frozenset([major])), *required[1:]]
    options = _list_series_for(required, request, target, matrix)
    if not options:
        # Packages that need different major versions each get their own libraries.
        majors = next((each.majors for each in required if each.majors), frozenset[int]())
        agreeing = [each for each in required if not each.majors or each.majors & majors]
        options = _list_series_for(agreeing, request, target, matrix)
    if not options:
        raise _refuse_needs(required, request, target, matrix)

    needs_nvcc = request.devel or any(each.is_compiled or each.runs_nvcc for each in needs)

    def preference(option: ToolkitChoice) -> tuple[object, ...]:
        served = [each for each in needs if each.allows_major(option.cuda)]
        return (
            option.provider.origin != "base",
            len(served),
            option.cuda == previous,
            matrix.toolkits[option.cuda].nvcc or not needs_nvcc,
            option.cuda == solved_series,
            # A binary may call functions that older libraries lack.
            all(
                parse_version(option.cuda) >= parse_version(each.built_with)
                for each in served
                if each.built_with and each.links_libraries
            ),
        )

    options.sort(key=preference, reverse=True)
    is_listed = any(option.cuda == solved_series for option in options)
    if solved_series and not (is_listed or needs_nvcc or asks_for_toolkit(request)):
        # The packages may pin a series that is older than the GPU. That is the last resort.
        machines = [_without_newer_gpu(each, solved_series, matrix) for each in target.machines]
        options += rank_toolkits(structs.replace(request, cuda=solved_series), machines, matrix)
    return options


def choose_other_series(
    needs: CudaNeeds, cuda: str, request: Request, target: Target, matrix: Matrix
) -> str | None:
    """Return a series with wheels for a package that cannot use the stack's libraries of ``cuda``.

    Return None if there is none, and raise ``IncompatibleError`` if the target runs none of them.
    """
    if needs.allows_major(cuda):
        # An old framework has its CUDA inside its own wheel.
        needs = needs._replace(majors=frozenset([parse_version(cuda).major]))
    needs = needs._replace(nvcc=None, cudnn=None)
    request = Request(as_of=request.as_of)
    options = _list_series_for([needs], request, target, matrix)
    if not options and needs.is_certain and _list_allowed_series([needs], request, (), matrix):
        raise _refuse_needs([needs], request, target, matrix)
    return next((each.cuda for each in options if each.provider.origin == "wheels"), None)


def _list_series_for(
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


def _refuse_needs(
    needs: Sequence[CudaNeeds], request: Request, target: Target, matrix: Matrix
) -> IncompatibleError:
    """Return the error that says why ``_list_series_for`` found no series."""
    require_toolkit(request, target, matrix=matrix)
    culprits = [each for each in needs if not _list_series_for([each], request, target, matrix)]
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
    error = IncompatibleError(Resolution(False, None, tuple(problems), (), (), target))
    if any(each.is_compiled for each in culprits):
        error.hint = "To build for the CPU only: --build-env FORCE_CUDA=0"
    return error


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
        # For a series that the user named, an earlier nvcc stands in for one that miscompiles.
        if option.cuda == request.cuda
        or all(satisfies_specifier(option.cuda, each.nvcc or "") for each in needs)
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
