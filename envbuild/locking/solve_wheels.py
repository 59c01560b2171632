"""Choose the stack and the Python packages of a new lock.

Four searches are nested. From the outside in, they choose:

1. A major CUDA version for plain names such as ``cudf``.
2. Another CUDA series for the frameworks, if a GPU package is refused with the first.
3. The releases of GPU packages that run on the target.
4. The frameworks' builds and the Python.
"""

from functools import partial

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.overrides import apply_overrides
from envbuild.compatibility.requested_frameworks import find_requested_frameworks
from envbuild.locking.dependency_overrides import try_fewest_overrides
from envbuild.locking.gpu_packages.cuda_variants import solve_cuda_variants
from envbuild.locking.gpu_packages.framework_cuda import solve_with_suitable_cuda
from envbuild.locking.gpu_packages.release_search import solve_fitting_releases
from envbuild.locking.gpu_packages.vendor_wheels import replace_vendor_stubs
from envbuild.locking.kept_pins import choose_nearest_stack
from envbuild.locking.lock_assembly import find_indirect_frameworks
from envbuild.locking.locked_versions import keep_locked_versions
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ChosenFile, exact_pins, reading_indexes
from envbuild.locking.stack_search.framework_aliases import choose_with_alias_requirements
from envbuild.locking.stack_search.python_trials import FrameworkNeeded
from envbuild.locking.stack_search.search_state import SolvedWheels, StackChoice
from envbuild.matrix.versions import parse_version
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.model.target import Target


def solve_request_wheels(
    request: Request, target: Target, resolver: DependencyResolver, previous: Lock | None
) -> SolvedWheels:
    """Choose a stack, and a file that runs on the target for every package that is needed."""

    def solve_for_cuda(real_request: Request, cuda: str | None) -> SolvedWheels:
        solve = partial(
            _solve_with_frameworks, cuda=cuda, target=target, resolver=resolver, previous=previous
        )
        return solve_fitting_releases(real_request, solve, target, resolver)

    solve = partial(
        solve_with_suitable_cuda, solve=solve_for_cuda, target=target, resolver=resolver
    )
    return solve_cuda_variants(request, solve, target, resolver, previous)


def _solve_with_frameworks(
    request: Request,
    cuda: str | None,
    target: Target,
    resolver: DependencyResolver,
    previous: Lock | None,
) -> SolvedWheels:
    """Choose a stack and the files. ``cuda`` limits the frameworks' builds, if it is given.

    If a package turns out to depend on a framework that the stack lacks, add that framework to the
    request and choose again.
    """
    indirect_frameworks: list[str] = []
    choose = partial(
        choose_nearest_stack,
        target=target,
        resolver=resolver,
        indirect_frameworks=indirect_frameworks,
        previous=previous,
    )
    choose_with_overrides = partial(try_fewest_overrides, solve=choose, matrix=resolver.matrix)
    while True:
        if cuda and not request.cuda and find_requested_frameworks(request, resolver.matrix):
            request = structs.replace(request, cuda=cuda)
        try:
            choice = choose_with_alias_requirements(request, resolver, choose_with_overrides)
        except FrameworkNeeded as needed:
            new_frameworks = needed.names
        else:
            choice = keep_locked_versions(choice, request, resolver)
            choice = _prefer_platform_wheels(choice, request, resolver)
            stack_packages = _find_stack_packages(choice, resolver)
            # Only the user's packages can add a framework. For example, TensorFlow 2.12 depends on
            # JAX, but a CPU build of JAX is enough for it.
            user_packages = choice.files.keys() - stack_packages
            in_stack = [part.framework.name for part in choice.candidate.parts]
            new_frameworks = find_indirect_frameworks(user_packages, in_stack, resolver.matrix)
            if not new_frameworks:
                return replace_vendor_stubs(SolvedWheels(request, choice, stack_packages), resolver)
        indirect_frameworks += new_frameworks
        requirements = (*request.requirements, *new_frameworks)
        request = apply_overrides(
            structs.replace(request, requirements=requirements), resolver.matrix
        )


def _prefer_platform_wheels(
    choice: StackChoice, request: Request, resolver: DependencyResolver
) -> StackChoice:
    """Replace a pure-Python wheel if another index has a compiled one of that release, as pip does.

    uv takes all the files of a release from the first index that has it.
    """
    sources, catalog, python = resolver.sources, resolver.catalog, choice.python
    if sources.first_index or python == "2.7":
        return choice
    tied = {name for name, _ in (*request.hashes, *sources.package_pages)}
    lines = map(Requirement, (*request.requirements, *request.constraints, *request.overrides))
    tied |= {line.name for line in lines if line.url}
    tied |= resolver.split_off_stubs(choice.files)[1].keys()
    files = dict(choice.files)
    for name, file in choice.files.items():
        if name in tied or not file.file.endswith("-any.whl"):
            continue
        with reading_indexes():
            release = catalog.wheels_of_release(name, parse_version(file.version))
        compiled = [
            wheel
            for wheel in release
            if not wheel.name.endswith("-any.whl") and catalog.is_wheel_for(wheel, python)
            if not wheel.yanked and catalog.is_released_by_as_of(wheel)
        ]
        if compiled:
            best = max(compiled, key=lambda wheel: catalog.wheel_rank(wheel, python))
            files[name] = ChosenFile.from_index_file(best)
    return choice._replace(files=files)


def _find_stack_packages(choice: StackChoice, resolver: DependencyResolver) -> set[str]:
    """Return the names of the chosen packages that the stack needs.

    These would be installed even if the user had requested nothing except the frameworks.
    """
    user_requirements = choice.requirements.user_requirements
    if not user_requirements:
        return set(choice.files)
    by_url = [text for text in user_requirements if Requirement(text).url]
    names_by_url = {Requirement(text).name for text in by_url}
    from_indexes = {name: file for name, file in choice.files.items() if name not in names_by_url}
    query = choice.requirements.stack_query._replace(constraints=exact_pins(from_indexes) + by_url)
    return set(resolver.solve(query))
