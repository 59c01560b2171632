"""List the GPU packages that can be recognised by name, and find the workload of each.

A package that only its binaries reveal is found during the audit, in ``audit.package_kernels``.
"""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Literal, NamedTuple

from msgspec import Struct

from envbuild.matrix.data_files import read_csv
from envbuild.matrix.schema import matches_patterns
from envbuild.matrix.tables import Matrix
from envbuild.util.resources import PACKAGE_DIR
from envbuild.verification.observations import Observations

NVCC = "nvcc"


class PackageWorkload(Struct, frozen=True, forbid_unknown_fields=True):
    """A row of ``workloads/packages/workloads.csv``, which describes one ``NAME_smoke.py``."""

    name: str
    """The name that the module and its jobs have."""
    distributions: str
    """Patterns for the names of the wheels and conda packages that it tests."""
    role: Literal["package", "framework-part", "toolkit"]
    """When it is tested.

    A ``package`` always is. A ``framework-part`` is tested in an image with no framework, or
    beside a package that ``uses`` it. A part of the ``toolkit`` is tested in an image that has
    nothing but CUDA. nvcc is also tested beside a package that may call it.
    """
    cpu_mode: bool
    compiles: bool
    """Whether it compiles kernels at run time, which can be tested without a GPU."""
    uses: str = ""
    """The name of a ``framework-part`` that this package relies on, and that is tested with it."""


class PackageInfo(NamedTuple):
    """An installed GPU package that is not a framework, or a compiler of the CUDA toolkit."""

    name: str
    """The installed distribution, such as ``cudf-cu12``, or the compiler's name."""
    version: str
    is_requested: bool
    workload: PackageWorkload | None
    is_dispensable: bool = False
    """Whether it came with a package that does without it, on a GPU that it cannot serve."""

    @property
    def is_toolkit(self) -> bool:
        """Whether this is nvcc or NVRTC."""
        return self.workload is not None and self.workload.role == "toolkit"

    def reports_cpu_build(self, observations: Observations) -> bool:
        """Return whether the package itself said that it was built without CUDA."""
        if self.workload is None:
            return False
        return bool(observations[f"{self.workload.name} build"].facts.get("cpu_only"))


@cache
def read_workload_table() -> dict[str, PackageWorkload]:
    """Return the packages' workloads by name."""
    rows = read_csv(PACKAGE_DIR / "workloads/packages/workloads.csv", PackageWorkload)
    return {row.name: row for row in rows}


def find_workload(distribution: str) -> PackageWorkload | None:
    """Return the workload that tests a distribution, if there is one."""
    rows = read_workload_table().values()
    return next((row for row in rows if matches_patterns(distribution, row.distributions)), None)


def list_known_packages(
    versions: Mapping[str, str],
    requested: Collection[str],
    matrix: Matrix,
    *,
    has_framework: bool,
    nvcc: str | None,
) -> tuple[PackageInfo, ...]:
    """Return the installed packages that have a workload, or that the matrix describes.

    ``versions`` has every installed package. ``nvcc`` is the CUDA series of the image's compiler,
    if it has one.
    """
    workloads = {name: find_workload(name) for name in versions}
    used = {row.uses for row in workloads.values() if row}
    rows = filter(None, map(matrix.package_named, versions))
    dispensable = " ".join(row.works_without for row in rows)
    packages = []
    toolkit = {}
    tested = set()
    # Two distributions may have the same workload. The one that the user named gets it.
    for name in sorted(versions, key=lambda name: (name not in requested, name)):
        row, is_requested = workloads[name], name in requested
        if not is_requested and matches_patterns(name, dispensable):
            packages.append(PackageInfo(name, versions[name], False, None, is_dispensable=True))
        elif row is None:
            is_needed = is_requested or not matrix.is_optional(name, "kernels")
            if is_needed and matrix.package_named(name):
                packages.append(PackageInfo(name, versions[name], is_requested, None))
        elif row.role == "toolkit":
            toolkit[row.name] = PackageInfo(row.name, versions[name], is_requested, row)
        elif row.name not in tested:
            only_came_with_framework = has_framework and row.name not in used
            if row.role == "package" or not only_came_with_framework:
                tested.add(row.name)
                packages.append(PackageInfo(name, versions[name], is_requested, row))
    compiler = [PackageInfo(NVCC, nvcc, True, read_workload_table()[NVCC])] if nvcc else []
    if not (has_framework or packages):
        toolkit |= {package.name: package for package in compiler}
        return tuple(toolkit[name] for name in sorted(toolkit))
    if any(_may_call_nvcc(package, matrix) for package in packages):
        packages += compiler
    return tuple(packages)


def _may_call_nvcc(package: PackageInfo, matrix: Matrix) -> bool:
    """Return whether a package compiles at run time, as FlashInfer does, and has no test of it."""
    row = matrix.package_named(package.name)
    return package.workload is None and row is not None and row.kernels == "run-time"


def list_opened_libraries(package: PackageInfo, cuda: str | None, matrix: Matrix) -> list[str]:
    """Return the sonames that the matrix says a package opens through the dynamic loader.

    ``cuda`` is the image's CUDA series, if it is known.
    """
    row = matrix.package_named(package.name)
    # Such a package finds its compiler in its own way, which the compiler's check tests.
    if row is None or (package.workload and package.workload.compiles):
        return []
    sonames = []
    for libraries in row.libraries:
        major = libraries.cuda or (cuda and cuda.partition(".")[0])
        if major and libraries.covers(package.version):
            sonames += [soname.format(major=major) for soname in libraries.sonames]
    return sonames
