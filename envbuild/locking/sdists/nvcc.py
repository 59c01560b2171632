"""Choose the CUDA compiler for a stack, and the GPU architectures that it compiles for."""

from msgspec import structs

from envbuild.compatibility.cuda_providers import FIRST_NVCC
from envbuild.indexes.conda_forge import solve_conda_packages
from envbuild.indexes.conda_solver import CondaSolver
from envbuild.indexes.settings import Sources
from envbuild.locking.conda_packages import solve_without_dependencies
from envbuild.locking.sdists.build_switches import find_source_build
from envbuild.locking.solvers.interface import ConflictError
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, satisfies_specifier
from envbuild.model.conda_package import CondaPackage
from envbuild.model.image_system import ImageSystem
from envbuild.model.lock import Lock
from envbuild.model.platform import LINUX_AMD64, Platform
from envbuild.model.stack import Stack, find_stack_parts
from envbuild.model.target import Target
from envbuild.nvidia.kernels import parse_kernel
from envbuild.util.errors import BadInputError

# GCC 12 is the newest whose output runs on Debian 12's libstdc++. With GCC 12, earlier releases of
# nvcc cannot compile the pybind11 of their time.
_FIRST_CUDA_FOR_GCC_12 = "12.4"
_CONDA_LIBRARIES = ("libcublas", "libcufft", "libcurand", "libcusolver", "libcusparse")


class CudaTooOldForNvccError(ConflictError):
    """The stack's CUDA version is older than the oldest nvcc on conda-forge."""


def conda_forge_has_nvcc(cuda: str | None) -> bool:
    """Return whether a CUDA series is new enough for conda-forge to have its nvcc."""
    return cuda is not None and parse_version(cuda) >= parse_version(FIRST_NVCC)


def has_nvcc(lock: Lock, matrix: Matrix) -> bool:
    """Return whether a lock can get nvcc, from conda-forge or from the user's own base image."""
    if lock.stack.cuda is None:
        return False
    return _gets_nvcc_from_conda(lock) or _has_users_base(lock, matrix)


def calls_nvcc(name: str, version: str, matrix: Matrix) -> bool:
    """Return whether a release of a package calls nvcc when it is used."""
    package = matrix.package_named(name)
    return package is not None and any(r.nvcc and r.covers(version) for r in package.libraries)


def list_run_time_compilers(lock: Lock, matrix: Matrix) -> list[str]:
    """Return the locked packages that call nvcc when they are used."""
    return [each.name for each in lock.distributions if calls_nvcc(each.name, each.version, matrix)]


def keep_nvcc_for_packages(lock: Lock, matrix: Matrix) -> Lock:
    """Return the lock with ``devel`` set if a package compiles kernels at run time, and say so."""
    names = " and ".join(list_run_time_compilers(lock, matrix))
    if lock.devel or not names:
        return lock
    toolkit = matrix.toolkits.get(lock.stack.cuda or "")
    is_available = toolkit is not None and toolkit.nvcc and not lock.cuda_from_base
    note = f"The image has nvcc, for the kernels of {names} that are compiled at run time."
    if not is_available:
        note = (
            f"{names} calls nvcc at run time, and none is known for this CUDA. To add it, give "
            "--devel, with a --base image that has nvcc if conda-forge has none."
        )
    notes = tuple(dict.fromkeys((*lock.notes, note)))
    return structs.replace(lock, devel=is_available, notes=notes)


def check_nvcc_available(lock: Lock, matrix: Matrix) -> None:
    """Raise ``BadInputError`` if a lock needs nvcc and cannot get it."""
    packages = [name for name, recipe in lock.recipes.items() if recipe.cuda == "required"]
    if has_nvcc(lock, matrix) or not (packages or lock.devel):
        return
    package = packages[0] if packages else None
    if lock.stack.cuda is None:
        raise BadInputError(
            f"{package or '--devel'} needs nvcc, and the lock has no CUDA.",
            "Lock again with --cuda, like --cuda 12.6",
        )
    raise _no_nvcc_error(lock.stack.cuda, package, lock.image_platform)


def solve_compiler_packages(
    lock: Lock, sources: Sources, system: ImageSystem, matrix: Matrix
) -> tuple[CondaPackage, ...]:
    """Return the conda packages of nvcc and its host compiler, if the lock needs them.

    Those that the lock already has are kept if they still fit.
    """
    cuda = lock.stack.cuda
    packages = [name for name, recipe in lock.recipes.items() if recipe.architectures]
    if cuda is None or not _gets_nvcc_from_conda(lock) or not (packages or lock.devel):
        return ()
    cuda = _choose_nvcc_series(cuda, lock, matrix)
    is_old = parse_version(cuda) < parse_version(_FIRST_CUDA_FOR_GCC_12)
    gcc = 11 if is_old and lock.stack.frameworks else 12
    subdir = system.platform.conda_subdir
    specs = [
        f"cuda-nvcc {cuda}.*",
        f"cuda-version {cuda}.*",
        f"gxx_{subdir} {gcc}.*",
        f"sysroot_{subdir} 2.28.*",
        # torch's headers include the profiler's, and its builds are parallel only with ninja.
        "cuda-profiler-api",
        "ninja",
    ]
    if lock.devel and not lock.stack.frameworks:
        specs += ["cmake", "make"]
    # NVIDIA's wheels have the headers that torch's include. conda keeps them in other packages.
    in_image = {each.name: each.version for each in lock.conda if each.name in _CONDA_LIBRARIES}
    specs += [f"{name}-dev =={version}" for name, version in in_image.items()]
    # NVML is a part of the driver, so its header and stub need not be of this very series.
    nvml = [f"cuda-nvml-dev {parse_version(cuda).major}.*"]
    try:
        with CondaSolver(sources, system) as solver:
            solved = solve_conda_packages(specs, solver, lock.compiler)
            solved += solve_without_dependencies(nvml, [], solver, lock.compiler)
    except BadInputError as error:
        if _has_users_base(lock, matrix):
            return ()
        raise _no_nvcc_error(cuda, packages[0] if packages else None, system.platform) from error
    # builders/nvcc.sh links to the image's copies of these large libraries.
    return tuple(package for package in solved if package.name not in in_image)


def cuda_arch_list(stack: Stack, target: Target, matrix: Matrix) -> str:
    """Return the value of ``TORCH_CUDA_ARCH_LIST`` for a target, such as ``8.0;9.0+PTX``.

    If the target has no GPUs, use the architectures that the first framework has kernels for.
    Without a framework, use the oldest architecture of each generation.
    """
    cuda = parse_version(stack.cuda or "0")
    compilable = [
        row.capability
        for row in matrix.architectures.values()
        if row.first_cuda and row.platform in (None, matrix.platform)
        if parse_version(row.first_cuda) <= cuda <= parse_version(row.last_cuda or str(cuda))
    ]
    capabilities = list(target.capabilities)
    if not capabilities:
        parts = find_stack_parts(stack, matrix)
        kernels = parts[0].build.kernels.split() if parts else []
        with_kernels = {"{}.{}".format(*parse_kernel(kernel).capability) for kernel in kernels}
        capabilities = [each for each in compilable if each in with_kernels]
    if not capabilities:
        by_generation = {parse_version(each).major: each for each in reversed(compilable)}
        capabilities = list(by_generation.values())
    architectures = {_architecture_for_gpu(capability, compilable) for capability in capabilities}
    return ";".join(sorted(architectures, key=lambda a: (parse_version(a.removesuffix("+PTX")), a)))


def _choose_nvcc_series(cuda: str, lock: Lock, matrix: Matrix) -> str:
    """Return the stack's series ``cuda``, or an earlier one if its nvcc miscompiles a package.

    Code from an earlier nvcc of the same major version runs with the stack's libraries.
    """
    built = [entry for entry in lock.sdists if entry.recipe and entry.recipe.architectures]
    rows = [find_source_build(entry.name, entry.version, matrix) for entry in built]
    version = parse_version(cuda)
    earlier = [
        series
        for series, toolkit in reversed(matrix.toolkits.items())
        if toolkit.nvcc and version.major == parse_version(series).major
        if parse_version(series) < version
    ]
    for series in (cuda, *earlier):
        if all(satisfies_specifier(series, row.cuda) for row in rows if row):
            return series
    return cuda


def _architecture_for_gpu(capability: str, compilable: list[str]) -> str:
    """Return the entry of ``TORCH_CUDA_ARCH_LIST`` for a GPU with this compute capability.

    ``compilable`` lists the capabilities that nvcc supports. If the GPU is newer than nvcc, use the
    newest of them, with ``+PTX`` if its major version differs from the GPU's.
    """
    not_newer = [other for other in compilable if parse_version(other) <= parse_version(capability)]
    nearest = max(not_newer, key=parse_version, default=capability)
    # A GPU runs machine code for an older architecture only within the same major version.
    if parse_version(nearest).major == parse_version(capability).major:
        return nearest
    return f"{nearest}+PTX"


def _gets_nvcc_from_conda(lock: Lock) -> bool:
    return conda_forge_has_nvcc(lock.stack.cuda) and not lock.cuda_from_base


def _has_users_base(lock: Lock, matrix: Matrix) -> bool:
    return lock.base is not None and not lock.uses_vendor_base(matrix)


def _no_nvcc_error(cuda: str, package: str | None, platform: Platform) -> BadInputError:
    """Return the error which says that nvcc is unavailable for this CUDA series.

    ``package`` is the package that needs nvcc, or None if only ``--devel`` needs it.
    """
    where = "" if platform == LINUX_AMD64 else f" on {platform.label}"
    message = f"{package or '--devel'} needs nvcc, and conda-forge has none for CUDA {cuda}{where}."
    hint = f"Give --base an image that has nvcc {cuda}, such as one of NVIDIA's -devel images"
    if conda_forge_has_nvcc(cuda):
        hint += "."
    else:
        hint += f", or choose a stack on CUDA {FIRST_NVCC} or later."
    if package:
        hint += " To build for the CPU only: --build-env FORCE_CUDA=0"
    if conda_forge_has_nvcc(cuda):
        return BadInputError(message, hint)
    return CudaTooOldForNvccError(message, hint)
