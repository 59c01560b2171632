"""The CUDA compiler for a stack, and the GPUs that it is to compile for."""

from envbuild.compatibility.cuda_providers import FIRST_NVCC
from envbuild.indexes.conda_forge import CondaPackage, solve
from envbuild.indexes.settings import Sources
from envbuild.locking.solvers.query import ConflictError
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version
from envbuild.model.lock import Lock
from envbuild.model.stack import Stack, parts_of
from envbuild.model.target import Target
from envbuild.nvidia.kernels import parse_kernel
from envbuild.util.errors import BadInputError

# What GCC 12 compiles runs on Debian 12's libstdc++. The first releases of nvcc 12 misread it in
# the pybind11 of their time.
_FIRST_FOR_GCC_12 = "12.4"


class TooOldError(ConflictError):
    """A later CUDA would have an nvcc."""


def comes_with(cuda: str | None) -> bool:
    return version(cuda or "0") >= version(FIRST_NVCC)


def is_available(lock: Lock) -> bool:
    """From conda-forge, or else from a base of the user's own."""
    return _from_conda(lock) or bool(lock.stack.cuda and lock.base and not lock.has_vendors_base)


def _from_conda(lock: Lock) -> bool:
    return comes_with(lock.stack.cuda) and not lock.cuda_from_base


def require(lock: Lock) -> None:
    """Refuse a lock that needs an nvcc and can get none."""
    needing = [f.name for f in lock.sdists if f.recipe and f.recipe.cuda == "required"]
    if is_available(lock) or not (needing or lock.devel):
        return
    who = needing[0] if needing else "--devel"
    if lock.stack.cuda is None:
        raise BadInputError(
            f"{who} needs the nvcc of a framework's CUDA, and the request has no framework.",
            "Name one, such as torch or cupy.",
        )
    raise _none_for(lock, who)


def packages(lock: Lock, sources: Sources, glibc: str) -> tuple[CondaPackage, ...]:
    """nvcc with a host compiler that it accepts, if anything in the lock calls for it."""
    needing = [f.name for f in lock.sdists if f.recipe and f.recipe.architectures]
    if not (_from_conda(lock) and (needing or lock.devel)):
        return ()
    cuda = lock.stack.cuda or ""
    gcc = 12 if version(cuda) >= version(_FIRST_FOR_GCC_12) else 11
    specs = [f"cuda-nvcc {cuda}.*", f"cuda-version {cuda}.*", f"gxx_linux-64 {gcc}.*"]
    # torch's headers include the profiler's, and its builds run in parallel only with ninja.
    specs += ["sysroot_linux-64 2.28.*", "cuda-profiler-api", "ninja"]
    try:
        return solve(specs, sources, glibc=glibc)
    except BadInputError as error:
        if lock.base and not lock.has_vendors_base:
            return ()
        raise _none_for(lock, needing[0] if needing else "--devel") from error


def _none_for(lock: Lock, who: str) -> BadInputError:
    cuda = lock.stack.cuda
    return (BadInputError if comes_with(cuda) else TooOldError)(
        f"{who} needs nvcc, and conda-forge has none for CUDA {cuda}.",
        f"Give --base an image that has nvcc {cuda}, such as one of NVIDIA's -devel images, or "
        f"choose a stack on CUDA {FIRST_NVCC} or later."
        + ("" if who == "--devel" else " To build for the CPU only: --build-env FORCE_CUDA=0"),
    )


def architectures(stack: Stack, target: Target) -> str:
    """As ``TORCH_CUDA_ARCH_LIST`` has them. With no target, those that the framework serves."""
    cuda = version(stack.cuda or "0")
    known = [
        row.capability
        for row in GLOBAL.architectures.values()
        if row.first_cuda and row.platform is None
        if version(row.first_cuda) <= cuda <= version(row.last_cuda or str(cuda))
    ]
    wanted = list(target.capabilities)
    if not wanted:
        kernels = (name for _, build in parts_of(stack)[:1] for name in build.kernels.split())
        served = {"{}.{}".format(*parse_kernel(name).capability) for name in kernels}
        wanted = [capability for capability in known if capability in served] or known
    found = {_nearest(capability, known) for capability in wanted}
    return ";".join(sorted(found, key=lambda text: (version(text.removesuffix("+PTX")), text)))


def _nearest(capability: str, known: list[str]) -> str:
    """A GPU that is newer than the compiler runs its family's older kernels, or else PTX."""
    older = [other for other in known if version(other) <= version(capability)]
    best = max(older, key=version, default=capability)
    return best if version(best).major == version(capability).major else f"{best}+PTX"
