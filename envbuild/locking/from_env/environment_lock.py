"""Lock an installed environment with exactly its versions, even if they are inconsistent."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.requested_frameworks import find_owning_framework
from envbuild.indexes.conda_solver import CondaSolver
from envbuild.indexes.python_index import PackageIndexes
from envbuild.indexes.settings import Sources
from envbuild.locking.conda_packages import solve_python_packages
from envbuild.locking.debian.debian_lock import add_debian_packages
from envbuild.locking.download_locations import with_request_locations
from envbuild.locking.from_env.installed_conda import TOOLKIT_PACKAGES
from envbuild.locking.from_env.installed_frameworks import (
    InstalledFramework,
    derive_stack,
    find_cuda_runtimes,
)
from envbuild.locking.from_env.interpreter import find_interpreter
from envbuild.locking.from_env.notes import (
    describe_interpreter,
    describe_loose_code,
    describe_modified_packages,
    describe_package_origins,
    describe_requested_changes,
)
from envbuild.locking.from_env.survey import EnvironmentSurvey
from envbuild.locking.glibc import BASE_GLIBC, COMMON_GLIBC
from envbuild.locking.gpu_packages.cpu_only import add_cpu_only_notes, is_cpu_only_note
from envbuild.locking.gpu_packages.locked_packages import list_locked_stack_packages
from envbuild.locking.lock_assembly import assemble_lock, check_hashes, framework_variables
from envbuild.locking.lock_entries import make_lock_entries
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.update.relock import relock
from envbuild.locking.update.requested_changes import locked_python_release
from envbuild.locking.without_compiler import check_without_compiler
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import is_in_series
from envbuild.model.conda_package import CondaPackage
from envbuild.model.image_system import ImageSystem
from envbuild.model.lock import Lock, LockedFile
from envbuild.model.platform import Platform
from envbuild.model.request import Request
from envbuild.model.stack import StackPart
from envbuild.model.target import Target
from envbuild.projects.metadata.requirement_lists import parse_requirements
from envbuild.util.errors import BadInputError
from envbuild.util.progress import SILENT, Progress

# An environment has these to install other packages, so they do not count as requested.
_INSTALLER_PACKAGES = {"pip", "setuptools", "wheel", "distribute", "uv", "cuda-toolkit"}


class EnvironmentLock(NamedTuple):
    """The result of locking an environment."""

    lock: Lock
    sources: Sources
    """The index settings, plus the locations of wheels installed or requested by path or URL."""
    notes: tuple[str, ...]
    """Sentences on how the image differs from the environment. They contain no paths or URLs."""


def lock_environment(
    python: str,
    request: Request,
    sources: Sources,
    progress: Progress = SILENT,
    *,
    platform: Platform,
    matrix: Matrix,
) -> EnvironmentLock:
    """Lock the packages of an installed environment, and then change the lock as ``request`` asks.

    ``request`` can add packages or change versions. ``python`` is the environment's interpreter or
    its folder. No code of the installed packages is run, and the result is not checked against any
    GPU or driver. ``platform`` is the image's, which need not be the environment's.
    """
    _refuse_unsupported_options(request)
    matrix = matrix.for_platform(platform.docker_name)
    interpreter = find_interpreter(python)
    progress.step("Reading the environment")
    series = _choose_python_series(interpreter.series, request, matrix)
    system = ImageSystem(platform, COMMON_GLIBC if request.base else BASE_GLIBC)
    survey = EnvironmentSurvey(
        interpreter, series, DependencyResolver(sources, system, None, matrix)
    )
    survey.replace_frameworks(request.cuda)
    survey.add_installers()
    unchanged_lock, stack_notes = _lock_survey(survey, request)

    direct_urls = [match.direct_url for match in survey.matches.values() if match.direct_url]
    sources = replace(sources, wheel_urls=(*sources.wheel_urls, *direct_urls))
    unchanged_lock = add_cpu_only_notes(unchanged_lock, PackageIndexes(sources), matrix)
    changes = _list_requested_changes(request, unchanged_lock)
    target = Target(platform=platform.docker_name)
    lock = relock(
        unchanged_lock, changes, target, sources, progress, include=request.include, matrix=matrix
    )
    check_hashes(lock.distributions, request)
    lock = structs.replace(lock, without_compiler=request.without_compiler)
    lock = check_without_compiler(lock, matrix)
    lock = add_debian_packages(lock, sources, progress=progress)

    notes = [
        *_describe_packages(survey, request, lock),
        *stack_notes,
        *(note for note in lock.notes if is_cpu_only_note(note, matrix)),
        *describe_requested_changes(unchanged_lock, lock),
    ]
    return EnvironmentLock(lock, with_request_locations(sources, request, matrix), tuple(notes))


def _refuse_unsupported_options(request: Request) -> None:
    if request.as_of or request.cuda_compat:
        flag = "--as-of" if request.as_of else "--cuda-compat"
        raise BadInputError(
            f"{flag} cannot be used with --from-env, which keeps the environment's versions."
        )
    if request.devel or request.build_env or request.build_network:
        raise BadInputError(
            "--devel, --build-env and --build-network cannot be used with --from-env."
        )


def _choose_python_series(installed: str, request: Request, matrix: Matrix) -> str:
    """Return the Python series for the image, such as ``3.12``.

    Use ``installed``, the environment's series, if envbuild supports it. Otherwise use the series
    given with ``--python``.
    """
    if installed in matrix.pythons:
        return installed
    for series in reversed(matrix.pythons):
        if request.python and is_in_series(series, request.python):
            return series
    raise BadInputError(
        f"The environment has Python {installed}, which no image can have.",
        f"Name another with --python: {', '.join(matrix.pythons)}.",
    )


def _lock_survey(survey: EnvironmentSurvey, request: Request) -> tuple[Lock, list[str]]:
    """Make a lock from the files that ``survey`` chose, before any change that the user requested.

    Also return notes on how the image's conda packages and CUDA differ from the environment's.
    """
    toolkit: tuple[CondaPackage, ...] = ()
    notes: list[str] = []
    if not survey.has_cuda_from_wheels:
        toolkit, notes = survey.conda.solve_toolkit(survey.resolver.sources, survey.resolver.system)
    versions = survey.versions | {package.name: package.version for package in toolkit}
    frameworks = survey.find_frameworks()
    stack, parts = derive_stack(frameworks, versions, survey.python, survey.matrix)
    python_packages = _solve_python(survey, parts)
    for package in python_packages:
        # A package such as pygpu has no wheel, but is not left out: the image has it from conda.
        if package.name not in versions:
            survey.notes.pop(package.name, None)
    without_runtime = []
    if not find_cuda_runtimes(versions, survey.matrix):
        without_runtime = [part for part in parts if not part.brings_cuda]

    lock = assemble_lock(
        platform=survey.resolver.platform,
        stack=stack,
        entries=_make_entries(survey, frameworks, parts),
        requested=_find_top_level_packages(survey, parts),
        conda=python_packages,
        toolkit=toolkit,
        # With several frameworks, the backend of a package such as Keras is the user's choice.
        variables=framework_variables(parts, survey.files if len(parts) == 1 else ()),
        apt=request.apt,
        base=request.base,
        cuda_from_base=bool(without_runtime and request.base),
        vendor_variant=survey.vendor_variant,
        origin="The lock of the environment",
    )
    packages = list_locked_stack_packages(lock, {}, survey.matrix)
    lock = structs.replace(lock, stack=structs.replace(stack, packages=packages))

    conda_in_image = {package.name for package in (*python_packages, *toolkit)}
    if survey.has_cuda_from_wheels:
        conda_in_image.update(TOOLKIT_PACKAGES)
    for record in survey.conda.find_left_out(conda_in_image):
        notes.append(f"{record.name} {record.version} is only a conda package, and is left out.")
    # A base image that the user chose is expected to bring the CUDA runtime.
    notes += _describe_frameworks(frameworks, [] if request.base else without_runtime)
    return lock, notes


def _solve_python(
    survey: EnvironmentSurvey, parts: Sequence[StackPart]
) -> tuple[CondaPackage, ...]:
    """Return the conda packages for the environment's exact Python release, such as 3.12.4.

    If conda-forge lacks that release, or the image has another Python series, use any release of
    the image's series.
    """
    candidate = Candidate(tuple(parts), (survey.python,))
    with CondaSolver(survey.resolver.sources, survey.resolver.system) as solver:
        if survey.interpreter.series == survey.python:
            with suppress(BadInputError):
                return solve_python_packages(candidate, survey.interpreter.release, solver)
        return solve_python_packages(candidate, survey.python, solver)


def _make_entries(
    survey: EnvironmentSurvey, frameworks: Sequence[InstalledFramework], parts: Sequence[StackPart]
) -> list[LockedFile]:
    """Return the lock entries of the environment's files.

    Each file goes into the same layer as in a normal ``make``, so that images can share layers.
    """
    root_names = ["pip", "cuda-toolkit", *_list_cuda_extras(parts)]
    for installed in frameworks:
        root_names += [installed.package, *installed.framework.requires]
    roots = parse_requirements(root_names)
    stack_packages = {root.name for root in roots} | survey.find_dependencies(roots)
    for name, file in survey.files.items():
        if survey.is_nvidia_library(name, file):
            stack_packages.add(name)
    for replacement in survey.replacements:
        for name in replacement.files:
            if not find_owning_framework(name, survey.matrix):
                stack_packages.add(name)

    direct_urls = {}
    for name, match in survey.matches.items():
        # A replacement build may have brought another file for the package.
        if match.direct_url and match.file == survey.files.get(name):
            direct_urls[name] = match.direct_url
    http = survey.resolver.index.http
    return make_lock_entries(
        survey.files, survey.python, stack_packages, direct_urls, http, survey.matrix
    )


def _find_top_level_packages(survey: EnvironmentSurvey, parts: Sequence[StackPart]) -> list[str]:
    """Return the packages that no other package requires, and that the user presumably wanted."""
    everything = parse_requirements([*survey.files, *_list_cuda_extras(parts)])
    names = {package.name for package in survey.included_packages}
    names |= {replacement.part.build.package for replacement in survey.replacements}
    names -= survey.find_dependencies(everything) | _INSTALLER_PACKAGES
    return [
        name
        for name, file in survey.files.items()
        if name in names and not survey.is_nvidia_library(name, file)
    ]


def _list_cuda_extras(parts: Sequence[StackPart]) -> list[str]:
    """Return a requirement such as ``jax[cuda12]`` for frameworks that need an extra for CUDA."""
    return [f"{build.package}[{build.extra}]" for _, build in parts if build.extra]


def _list_requested_changes(request: Request, lock: Lock) -> list[str]:
    """Convert the request to the requirement strings that ``relock`` takes.

    For example, ``numpy<2 --python 3.11`` becomes ``["numpy<2", "python==3.11"]``.
    """
    present = {entry.name for entry in lock.distributions}
    present |= {requirement.name for requirement in parse_requirements(request.requirements)}
    # relock treats each line as a requirement, and would install a package that is only
    # constrained. So pass on only the constraints for packages that are locked or requested.
    constraints = [text for text in request.constraints if Requirement(text).name in present]
    pins = {"python": request.python, "cuda": request.cuda, "cudnn": request.cudnn}
    pin_lines = [f"{name}=={version}" for name, version in pins.items() if version]
    return [*request.requirements, *constraints, *pin_lines]


def _describe_packages(survey: EnvironmentSurvey, request: Request, lock: Lock) -> Iterator[str]:
    """Yield the notes on the environment's Python and its Python packages."""
    yield from describe_interpreter(
        survey.interpreter, survey.foreign_platform, lock.image_platform
    )
    yield from describe_package_origins(survey.included_packages)
    yield from describe_loose_code(survey.folders, survey.packages.values())
    yield from describe_modified_packages(survey.included_packages)

    # Skip the notes on packages that the user requested, since the request decides what the image
    # gets for them. The names of packages requested by folder or git URL are in lock.recipes.
    requested = {requirement.name for requirement in parse_requirements(request.requirements)}
    requested |= lock.recipes.keys()
    for name, note in sorted(survey.notes.items()):
        if name not in requested:
            yield note

    installed_python = survey.interpreter.release
    locked_python = locked_python_release(lock)
    if not request.python and not is_in_series(locked_python, installed_python):
        yield f"conda-forge has no Python {installed_python}, so the image has {locked_python}."


def _describe_frameworks(
    frameworks: Sequence[InstalledFramework], without_runtime: Sequence[StackPart]
) -> Iterator[str]:
    for installed in frameworks:
        if not installed.builds:
            yield (
                f"envbuild does not know the build of {installed.package} {installed.release}, so "
                "it cannot tell which GPUs that fits."
            )
    for framework, build in without_runtime:
        yield (
            f"The environment has no CUDA runtime for {framework.name} {build.version}, and the "
            "machine's own is left out; --cuda adds one."
        )
