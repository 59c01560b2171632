"""Choose the conda packages that an image needs although the request does not name them.

Python always comes from conda. CUDA comes from conda if NVIDIA has no wheels for its version.
"""

from collections.abc import Sequence
from contextlib import suppress

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.cuda_providers import links_nccl
from envbuild.indexes.conda_forge import solve_conda_packages
from envbuild.indexes.conda_solver import CondaSolver
from envbuild.locking.solvers.wheel_tags import python_abi_tag
from envbuild.matrix.versions import version_series
from envbuild.model.conda_package import CondaPackage
from envbuild.util.errors import BadInputError

COMPAT_DRIVER_PACKAGE = "cuda-compat-impl"
"""The conda package with the files of NVIDIA's forward-compatibility driver."""

# Old builds of Python depend on these. An image gets them as wheels, or not at all.
_INSTALLED_AS_WHEELS = ("certifi", "packaging", "pip", "setuptools", "wheel")


def solve_python_packages(
    candidate: Candidate,
    python: str,
    solver: CondaSolver,
    preferred: Sequence[CondaPackage] = (),
) -> tuple[CondaPackage, ...]:
    """Return the conda packages for Python, plus any conda packages that the frameworks need.

    ``python`` is a series such as ``3.12``, or a release such as ``3.12.4``.

    ``candidate`` is the stack with those frameworks. The ``preferred`` packages are kept if they
    still fit.
    """
    python_series = version_series(python)
    # The ABI rules out PyPy and the free-threaded build.
    specs = [
        f"python {python}.*",
        f"python_abi {python_series}.* *_{python_abi_tag(python_series)}",
    ]
    solved: tuple[CondaPackage, ...] = ()
    if candidate.links_driver or any(build.links_driver for _, build in candidate.parts):
        # NVIDIA's stub driver lets the checks import the framework on a machine with no GPU. If the
        # channel lacks it for this platform, the checks generate a stub of their own.
        with_stub = [*specs, f"cuda-driver-dev_{solver.subdir} 12.*"]
        with suppress(BadInputError):
            solved = solve_conda_packages(with_stub, solver, preferred)
            specs = with_stub
    solved = solved or solve_conda_packages(specs, solver, preferred)
    interpreter = [package for package in solved if package.name not in _INSTALLED_AS_WHEELS]
    framework_specs = [spec for _, build in candidate.parts for spec in build.conda]
    return (
        *interpreter,
        *solve_without_dependencies(framework_specs, specs, solver, preferred),
    )


def add_framework_packages(
    environment: tuple[CondaPackage, ...],
    candidate: Candidate,
    python: str,
    solver: CondaSolver,
    preferred: Sequence[CondaPackage],
) -> tuple[CondaPackage, ...]:
    """Add to a conda environment the conda packages that its frameworks' wheels need."""
    needs_packages = any(build.links_driver or build.conda for _, build in candidate.parts)
    if not (needs_packages or candidate.links_driver):
        return environment
    plain = Candidate((), (python,))
    present = (*environment, *solve_python_packages(plain, python, solver, preferred))
    names = {package.name for package in present}
    needed = solve_python_packages(candidate, python, solver, preferred)
    return (*environment, *(package for package in needed if package.name not in names))


def solve_toolkit_packages(
    candidate: Candidate,
    solver: CondaSolver,
    preferred: Sequence[CondaPackage] = (),
) -> tuple[CondaPackage, ...]:
    """Return the CUDA libraries and the forward-compatibility driver that come from conda."""
    specs = []
    if candidate.provider.origin == "conda":
        specs.append(f"cudatoolkit {candidate.cuda}.*")
        if candidate.provider.adds_cudnn:
            specs.append(f"cudnn {candidate.cudnn}.*")
        if links_nccl(candidate.parts):
            specs.append("nccl")
    packages = solve_without_dependencies(specs, [], solver, preferred)
    if candidate.compat:
        metapackage = f"cuda-compat {candidate.compat}.*"
        packages += solve_without_dependencies(
            [COMPAT_DRIVER_PACKAGE], [metapackage], solver, preferred
        )
    return packages


def solve_without_dependencies(
    specs: Sequence[str],
    compatible_with: Sequence[str],
    solver: CondaSolver,
    preferred: Sequence[CondaPackage] = (),
) -> tuple[CondaPackage, ...]:
    """Solve conda specs, and return only the packages that ``specs`` names.

    Their dependencies are left out, because the base image and the wheels provide them. The specs
    in ``compatible_with`` limit the chosen versions, but their packages are not returned.
    """
    if not specs:
        return ()
    names = {spec.split()[0] for spec in specs}
    solved = solve_conda_packages([*specs, *compatible_with], solver, preferred)
    return tuple(package for package in solved if package.name in names)
