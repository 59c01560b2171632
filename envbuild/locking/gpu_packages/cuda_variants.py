"""Solve a request whose packages have a separate build for each CUDA, as ``cudf-cu12`` is."""

from collections.abc import Callable, Collection, Iterable

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.plain_names import find_variants, list_cuda_majors, to_real_requirements
from envbuild.compatibility.requested_frameworks import find_requested_frameworks
from envbuild.compatibility.resolver import IncompatibleError, Resolution, list_candidates
from envbuild.compatibility.toolkit import rank_toolkits
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ConflictError, reading_indexes
from envbuild.locking.stack_search.search_state import SolvedWheels
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.tables import Matrix
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.model.target import Target

SolveForCuda = Callable[[Request, str | None], SolvedWheels]
"""Solves a request. Its frameworks must be builds for the CUDA version, if one is given."""


def solve_cuda_variants(
    request: Request,
    solve: SolveForCuda,
    target: Target,
    resolver: DependencyResolver,
    previous: Lock | None,
) -> SolvedWheels:
    """Replace plain names by their builds for the best major CUDA version that has a solution.

    A plain name among the dependencies is replaced too: see ``sdists/alias_stubs.py``.
    """
    errors: list[ConflictError | IncompatibleError] = []
    with reading_indexes():
        private = {
            requirement.name
            for requirement in _list_plain_requirements(request, resolver.matrix)
            if resolver.aliases.is_private(requirement.name)
        }
    for major in rank_cuda_majors(request, target, resolver, previous):
        resolver.aliases.cuda_major = major
        real_request = with_real_names(request, major, resolver.matrix, private)
        is_renamed = real_request.requirements != request.requirements
        try:
            solved = solve(real_request, major if is_renamed else None)
            cuda = solved.choice.candidate.cuda
            if cuda and _to_major(cuda) != major and _list_used_aliases(solved, resolver):
                solved = solve(real_request, major)
        except (ConflictError, IncompatibleError) as error:
            if not (is_renamed or resolver.aliases.listed):
                raise
            errors.append(error)
            continue
        notes = _describe_names(request, solved, major, resolver)
        return solved._replace(choice=solved.choice._replace(notes=notes + solved.choice.notes))
    raise errors[0]


def rank_cuda_majors(
    request: Request, target: Target, resolver: DependencyResolver, previous: Lock | None
) -> list[str]:
    """Return the major CUDA versions to try, best first. There is always at least one."""
    matrix = resolver.matrix
    if find_requested_frameworks(request, matrix):
        vendor = resolver.sources.vendor_allowed
        best = next(list_candidates(request, target, vendor=vendor, matrix=matrix), None)
        series = [best.cuda] if best else []
    else:
        series = []
    options = Request(cuda=request.cuda, as_of=request.as_of, cuda_compat=request.cuda_compat)
    series += [choice.cuda for choice in rank_toolkits(options, target.machines, matrix)]
    fitting = list(dict.fromkeys(_to_major(cuda) for cuda in series if cuda))
    if previous and previous.stack.cuda:
        kept = _to_major(previous.stack.cuda)
        fitting.sort(key=lambda major: major != kept)

    built = list_cuda_majors(request.requirements, matrix)
    usable = [major for major in fitting if built is None or major in built]
    if usable:
        return usable
    plain = _list_plain_requirements(request, matrix)
    if plain and request.cuda and _to_major(request.cuda) not in (built or ()):
        raise _refuse_missing_build(plain, request.cuda, target, matrix)
    # The target runs none of the builds. Trying the oldest gives the refusal that says why.
    return (built or fitting or [_to_major(request.cuda or list(matrix.toolkits)[-1])])[-1:]


def _to_major(cuda: str) -> str:
    return cuda.partition(".")[0]


def _list_plain_requirements(request: Request, matrix: Matrix) -> list[Requirement]:
    """Return the requirements that leave the choice of a CUDA variant to envbuild."""
    plain = []
    for requirement in map(Requirement, request.requirements):
        variants = find_variants(requirement, matrix)
        is_chosen = any(
            row.distribution == requirement.name and row.extra in (None, *requirement.extras)
            for row in variants
        )
        if variants and not is_chosen:
            plain.append(requirement)
    return plain


def _refuse_missing_build(
    plain: list[Requirement], cuda: str, target: Target, matrix: Matrix
) -> IncompatibleError:
    builds = []
    for requirement in plain:
        majors = sorted({row.cuda for row in find_variants(requirement, matrix)})
        builds.append(f"{requirement} is built for CUDA {' and '.join(majors)}")
    problem = Problem(Cause.NO_SUCH_BUILD, f"{', and '.join(builds)}, not for CUDA {cuda}.")
    return IncompatibleError(Resolution(False, None, (problem,), (), (), target))


def with_real_names(
    request: Request, major: str, matrix: Matrix, private: Collection[str] = ()
) -> Request:
    """Return the request with its plain names replaced. Other lines stay exactly as they are.

    A package in ``private`` keeps its name, but still gets the extra for its CUDA, if it has one.
    """
    plain = set()
    for requirement in _list_plain_requirements(request, matrix):
        real = Requirement(to_real_requirements([str(requirement)], major, matrix)[0])
        if real.name == requirement.name or requirement.name not in private:
            plain.add(str(requirement))

    def rename(texts: Iterable[str]) -> tuple[str, ...]:
        """Add the real name's line beside each one that limits a plain name."""
        lines = []
        for text in texts:
            real = Requirement(to_real_requirements([text], major, matrix)[0])
            lines += [text] if real.name == Requirement(text).name else [text, str(real)]
        return tuple(lines)

    requirements = [
        to_real_requirements([text], major, matrix)[0] if text in plain else text
        for text in request.requirements
    ]
    return structs.replace(
        request,
        requirements=tuple(requirements),
        constraints=rename(request.constraints),
        overrides=rename(request.overrides),
    )


def _list_used_aliases(solved: SolvedWheels, resolver: DependencyResolver) -> dict[str, str]:
    listed = resolver.aliases.listed
    return {plain: real for plain, real in listed.items() if real in solved.choice.files}


def _describe_names(
    request: Request, solved: SolvedWheels, major: str, resolver: DependencyResolver
) -> list[str]:
    real_names = _list_used_aliases(solved, resolver)
    for requirement in _list_plain_requirements(request, resolver.matrix):
        real = Requirement(to_real_requirements([str(requirement)], major, resolver.matrix)[0])
        extras = ",".join(sorted(real.extras - requirement.extras))
        if real.name in solved.choice.files and (extras or real.name != requirement.name):
            real_names[requirement.name] = f"{real.name}[{extras}]" if extras else real.name
    return [
        f"{plain} is installed as {real}, its build for CUDA {major}."
        for plain, real in real_names.items()
    ]
