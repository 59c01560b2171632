"""Choose a framework's build whose CUDA and cuDNN the packages beside it can use too."""

from collections.abc import Callable
from contextlib import suppress

from msgspec import structs

from envbuild.compatibility.resolver import IncompatibleError
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.stack_search.search_state import SolvedWheels
from envbuild.locking.toolkit.cuda_needs import CudaNeeds, find_cuda_needs
from envbuild.locking.toolkit.library_wheels import find_solved_series, has_own_libraries
from envbuild.matrix.versions import is_in_series, parse_version
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.util.errors import BadInputError


def share_framework_cuda(
    solved: SolvedWheels,
    solve: Callable[[Request], SolvedWheels],
    target: Target,
    resolver: DependencyResolver,
) -> SolvedWheels:
    """Choose the framework's build again, if a package needs another major CUDA or cuDNN.

    ``solve`` solves a request. The first solution stays if the frameworks have no such build, or if
    one of the user's other packages would have to be older. Without a framework, the same goes for
    plain names such as ``cudf``, which have a build for each major CUDA version.
    """
    request, choice = solved.request, solved.choice
    cuda = choice.candidate.cuda or find_solved_series(choice.files, resolver.matrix)
    cudnn = choice.candidate.cudnn
    if cuda is None:
        return solved
    for needs in find_cuda_needs(solved, target, resolver):
        has_cuda = needs.allows_major(cuda) or has_own_libraries(
            needs, choice.files, resolver.matrix
        )
        has_cudnn = not (needs.cudnn and cudnn) or is_in_series(cudnn or "", needs.cudnn)
        if not needs.is_certain or (has_cuda and has_cudnn):
            continue
        major = str(max(needs.majors)) if needs.majors else None
        narrowed = structs.replace(
            request,
            cuda=request.cuda or major,
            cudnn=request.cudnn or (needs.cudnn if cudnn else None),
        )
        if narrowed == request:
            continue
        with suppress(BadInputError, IncompatibleError):
            shared = solve(narrowed)
            if not _has_older_user_package(shared, solved):
                note = _describe_choice(shared, needs)
                notes = [*shared.choice.notes, note]
                return shared._replace(choice=shared.choice._replace(notes=notes))
    return solved


def _has_older_user_package(new: SolvedWheels, old: SolvedWheels) -> bool:
    new_files, old_files = new.choice.files, old.choice.files
    return any(
        parse_version(new_files[name].version) < parse_version(old_files[name].version)
        for name in old.choice.requirements.requested
        if name in new_files and name in old_files and name not in old.stack_packages
        if not any(name in part.build.companions for part in old.choice.candidate.parts)
    )


def _describe_choice(shared: SolvedWheels, needs: CudaNeeds) -> str:
    candidate = shared.choice.candidate
    builds = " and ".join(part.label(candidate.cuda or "") for part in candidate.parts)
    needed = [f"CUDA {max(needs.majors)}"] if needs.majors else []
    needed += [f"cuDNN {needs.cudnn}"] if needs.cudnn else []
    return f"Chose {builds or 'one CUDA for all'}, because {needs} needs {' and '.join(needed)}."
