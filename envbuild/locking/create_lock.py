"""Create a new lock for a request."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec import structs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.compatibility.other_hardware import refuse_other_hardware_packages
from envbuild.compatibility.overrides import apply_overrides
from envbuild.compatibility.requested_frameworks import find_requested_frameworks
from envbuild.indexes.conda_solver import CondaSolver
from envbuild.indexes.settings import Sources
from envbuild.locking.conda.held_packages import ResolverOverConda
from envbuild.locking.conda_packages import (
    add_framework_packages,
    solve_python_packages,
    solve_toolkit_packages,
)
from envbuild.locking.debian.debian_lock import add_debian_packages, start_debian_prefetch
from envbuild.locking.dependency_overrides import describe_unused_overrides
from envbuild.locking.forced_changes import describe_forced_changes, describe_source_builds
from envbuild.locking.glibc import BASE_GLIBC, VENDOR_IMAGE_GLIBC
from envbuild.locking.gpu_packages.cpu_only import add_cpu_only_notes
from envbuild.locking.gpu_packages.package_judge import is_judged_as_package, list_stack_packages
from envbuild.locking.kept_pins import list_preferred_versions
from envbuild.locking.lock_assembly import (
    assemble_lock,
    check_hashes,
    find_cudnn_version,
    find_vendor_image,
    find_vendor_variant,
    framework_variables,
)
from envbuild.locking.lock_entries import make_lock_entries
from envbuild.locking.lock_fit import require_packages_fit
from envbuild.locking.locked_hashes import without_locked_hashes
from envbuild.locking.sdists.build_recipes import (
    add_build_tools,
    check_build_options,
    is_abi_dependency,
    make_source_entry,
)
from envbuild.locking.sdists.direct_sources import replace_sources_with_stubs
from envbuild.locking.sdists.source_dependencies import check_source_constraints
from envbuild.locking.solve_wheels import solve_request_wheels
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.stack_search.search_state import SolvedWheels
from envbuild.locking.toolkit.add_cuda import add_cuda
from envbuild.locking.toolkit.share_cuda import share_framework_cuda
from envbuild.locking.without_compiler import check_without_compiler, refuse_devel_without_compiler
from envbuild.matrix.tables import Matrix, load_matrix
from envbuild.model.image_system import ImageSystem
from envbuild.model.lock import Lock, LockedFile
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.util.progress import SILENT, Progress


def lock(
    request: Request,
    target: Target,
    sources: Sources | None = None,
    *,
    glibc: str = BASE_GLIBC,
    progress: Progress = SILENT,
    matrix: Matrix | None = None,
    previous: Lock | None = None,
) -> Lock:
    """Choose the best stack that fits the target and the requested packages, and pin every file.

    ``glibc`` is the glibc version of the base image. ``sources`` defaults to the indexes that this
    machine is configured with. The packages of the lock ``previous`` are kept where they
    still suit the request. If it is for another platform, their versions are.
    """
    refuse_devel_without_compiler(request)
    sources = sources or Sources.discover()
    matrix = (matrix or load_matrix()).for_platform(target.platform)
    sources = sources.with_channels(request.all_channels, matrix)
    progress.step("Locking packages")
    if not request.base and _may_use_vendor_image(request, matrix):
        glibc = VENDOR_IMAGE_GLIBC
    system = ImageSystem(target.image_platform, glibc)
    resolver = ResolverOverConda(
        sources, system, request.as_of, matrix, list_preferred_versions(previous), progress
    )
    # Debian's and conda-forge's indexes are read while uv solves.
    debian_prefetch = start_debian_prefetch(request, system.platform, sources, previous)
    with CondaSolver(sources, system) as conda_solver:
        if not request.conda:
            conda_solver.preload()
        result, held = _lock_packages(request, target, resolver, conda_solver, previous)
    if not result.base:
        progress.activity("locking Debian's packages")
        debian_prefetch.result()
    result = add_debian_packages(result, sources, previous, progress=progress)
    # A source package is compiled against conda's own framework and NumPy.
    compiled_against = {name: held[name] for name in held if is_abi_dependency(name, matrix)}
    with resolver.holding(compiled_against, check=False):
        return add_build_tools(result, target, resolver)


def _lock_packages(
    request: Request,
    target: Target,
    resolver: ResolverOverConda,
    conda_solver: CondaSolver,
    previous: Lock | None,
) -> tuple[Lock, Mapping[str, str]]:
    """Return a lock of the Python and conda packages, and the distributions that conda installs."""
    matrix, progress = resolver.matrix, resolver.progress
    with_stubs, source_notes = replace_sources_with_stubs(
        apply_overrides(request, matrix), resolver, progress
    )
    with_stubs = _limit_python_by_sources(apply_overrides(with_stubs, matrix), resolver)
    solve_wheels = partial(
        solve_request_wheels, target=target, resolver=resolver, previous=previous
    )
    conda = None
    if request.conda:
        # Imported here, because it loads rattler.
        from envbuild.locking.conda.solve_request import solve_conda_request

        conda = solve_conda_request(with_stubs, target, resolver, solve_wheels, previous)
        solved = add_cuda(conda.wheels, target, resolver, previous, conda.packages)
    else:
        solved = share_framework_cuda(solve_wheels(with_stubs), solve_wheels, target, resolver)
        solved = add_cuda(solved, target, resolver, previous)
    solved_request, choice = solved.request, solved.choice
    check_source_constraints(request, solved_request, choice.files, matrix)
    refuse_other_hardware_packages(choice.files, matrix)

    python = choice.python
    candidate = conda.stack if conda and conda.stack else choice.candidate
    preferred = (*previous.conda, *previous.toolkit) if previous else ()
    solve_python = (
        partial(add_framework_packages, conda.packages) if conda else solve_python_packages
    )
    # The conda packages are solved while the wheels' sizes and hashes are fetched.
    with ThreadPoolExecutor(1) as pool:
        python_packages = pool.submit(solve_python, candidate, python, conda_solver, preferred)
        toolkit_packages = pool.submit(solve_toolkit_packages, candidate, conda_solver, preferred)
        entries = _make_entries(solved, with_stubs, resolver)
    check_hashes(entries, without_locked_hashes(solved_request))

    stack = structs.replace(candidate.stack(python), packages=_list_gpu_packages(solved, matrix))
    held = conda.held if conda else {}
    conda_names = [canonicalize_name(package.name) for package in python_packages.result()]
    requested = choice.files.keys() & choice.requirements.requested
    if conda:
        requested -= conda.dependencies
    result = assemble_lock(
        platform=resolver.platform,
        stack=structs.replace(stack, cudnn=find_cudnn_version(entries, matrix) or stack.cudnn),
        entries=entries,
        requested=requested,
        conda=python_packages.result(),
        toolkit=toolkit_packages.result(),
        variables=framework_variables(candidate.parts, {*requested, *held}),
        environment=dict(request.variables),
        apt=request.apt,
        base=request.base or find_vendor_image(candidate.parts),
        cuda_from_base=candidate.needs_base,
        vendor_variant=find_vendor_variant(candidate.parts),
        cuda_compat=candidate.compat,
        notes=[
            *(conda.notes if conda else ()),
            *choice.notes,
            *describe_source_builds(choice, resolver),
            *describe_forced_changes(choice, solved_request, target, resolver),
            *candidate.python_warnings(python),
            *describe_unused_overrides(
                solved_request, [*choice.files, *held, *conda_names], python, matrix
            ),
            *source_notes,
            *check_build_options(entries, request),
        ],
        devel=request.devel,
        compiler=previous.compiler if previous and previous.platform == target.platform else (),
        without_compiler=request.without_compiler,
    )
    result = check_without_compiler(result, matrix)
    # Without a framework, CUDA was chosen after the packages, and some of their limits are on it.
    require_packages_fit(result, solved.scans, target, matrix)
    return add_cpu_only_notes(result, resolver.index, matrix), held


def _may_use_vendor_image(request: Request, matrix: Matrix) -> bool:
    frameworks = [requested.framework for requested in find_requested_frameworks(request, matrix)]
    return any(build.image for framework in frameworks for build in framework.builds)


def _limit_python_by_sources(request: Request, resolver: DependencyResolver) -> Request:
    """Narrow the request's Python range by the ``requires-python`` of its source packages.

    This covers the folders, archives and repositories that the request names, whose upper bounds uv
    would ignore. If the user chose a series, as in ``--python 3.12``, nothing is changed.
    """
    if "." in (request.python or ""):
        return request
    ranges = [request.requires_python]
    for requirement in map(Requirement, request.requirements):
        if requirement.url and not requirement.marker:
            source = resolver.source_of_stub(requirement.url)
            if source:
                ranges.append(source.description.requires_python)
    return structs.replace(request, requires_python=",".join(filter(None, ranges)) or None)


def _list_gpu_packages(solved: SolvedWheels, matrix: Matrix) -> dict[str, str]:
    requested = solved.choice.requirements.requested
    files = solved.choice.files
    versions = {
        name: files[name].version
        for name in sorted(files, key=lambda name: (name not in requested, name))
        if is_judged_as_package(name, name in solved.stack_packages, requested, matrix)
    }
    return list_stack_packages(versions, solved.scans, matrix)


def _make_entries(
    solved: SolvedWheels, request: Request, resolver: DependencyResolver
) -> list[LockedFile]:
    """Return the lock entries of the chosen files, sorted by name."""
    choice, stack_packages = solved.choice, solved.stack_packages
    files, sources = resolver.split_off_stubs(choice.files)
    direct_urls = {r.name: r.url for r in map(Requirement, request.requirements) if r.url}
    direct_urls |= solved.vendor_urls
    entries = make_lock_entries(
        files, choice.python, stack_packages, direct_urls, resolver.index.http, resolver.matrix
    )
    for name, source in sources.items():
        network = name in request.build_network
        entries.append(
            make_source_entry(name, source, files, dict(request.build_env), network=network)
        )
    return sorted(entries, key=lambda entry: entry.name)
