"""The conda packages of a stack: its Python, and the CUDA that is older than NVIDIA's wheels."""

from collections.abc import Sequence

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.cuda_providers import links_nccl
from envbuild.indexes.conda_forge import CondaPackage, solve
from envbuild.indexes.settings import Sources
from envbuild.locking.solvers.query import abi_of
from envbuild.matrix.versions import series

# Old builds of Python depend on these. An image has them from its wheels, or not at all.
_AS_WHEELS = ("certifi", "packaging", "pip", "setuptools", "wheel")


def python_packages(
    candidate: Candidate, python: str, sources: Sources, glibc: str
) -> tuple[CondaPackage, ...]:
    """``python`` is a series, or one release of it."""
    # The usual ABI: not PyPy, and not the free-threaded build.
    line = series(python)
    specs = [f"python {python}.*", f"python_abi {line}.* *_{abi_of(line)}"]
    if any(build.links_driver for _, build in candidate.parts):
        # NVIDIA's stub of the driver, which lets the checks import it where there is none.
        specs.append("cuda-driver-dev_linux-64 12.*")
    found = [p for p in solve(specs, sources, glibc=glibc) if p.name not in _AS_WHEELS]
    extra = [spec for _, build in candidate.parts for spec in build.conda]
    return (*found, *only(extra, specs, sources, glibc))


def toolkit_packages(
    candidate: Candidate, sources: Sources, glibc: str
) -> tuple[CondaPackage, ...]:
    specs = []
    if candidate.supply.origin == "conda":
        specs.append(f"cudatoolkit {candidate.cuda}.*")
        specs += [f"cudnn {candidate.cudnn}.*"] if candidate.supply.adds_cudnn else []
        specs += ["nccl"] if links_nccl(candidate.parts) else []
    found = only(specs, [], sources, glibc)
    if candidate.compat:
        found += only(["cuda-compat-impl"], [f"cuda-compat {candidate.compat}.*"], sources, glibc)
    return found


def only(
    specs: Sequence[str], beside: Sequence[str], sources: Sources, glibc: str
) -> tuple[CondaPackage, ...]:
    """These packages without their dependencies, which the base and the wheels stand in for."""
    names = {spec.split()[0] for spec in specs}
    solved = solve([*specs, *beside], sources, glibc=glibc) if specs else ()
    return tuple(package for package in solved if package.name in names)
