"""Turn a plain name, such as ``cudf``, into the build for one CUDA version: ``cudf-cu12``."""

from collections.abc import Iterable

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuild.matrix.package_schema import CudaVariant, GpuPackage
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import is_in_series, lower_bounds


def find_variants(requirement: Requirement, matrix: Matrix) -> list[CudaVariant]:
    """Return the CUDA variants that a requirement can mean, newest CUDA first.

    ``cudf`` can mean any, and ``cudf-cu12`` or ``numba-cuda[cu12]`` only one. The list is empty if
    the package, or the version that is asked for, has no variants.
    """
    package = matrix.package_named(requirement.name)
    if package is None or requirement.url:
        return []
    variants = [row for row in package.variants if may_overlap(requirement.specifier, row.versions)]
    if requirement.name != package.name:
        variants = [row for row in variants if row.distribution == requirement.name]
    if any(row.extra in requirement.extras for row in package.variants):
        variants = [row for row in variants if row.extra in requirement.extras]
    return sorted(variants, key=lambda row: int(row.cuda), reverse=True)


def list_cuda_majors(requirements: Iterable[str], matrix: Matrix) -> list[str] | None:
    """Return the major CUDA versions that all the requirements have a build for, newest first.

    Return None if no requirement has a separate build for each CUDA version.
    """
    majors = None
    for text in requirements:
        own = list(dict.fromkeys(row.cuda for row in find_variants(Requirement(text), matrix)))
        if own:
            majors = own if majors is None else [major for major in majors if major in own]
    return majors


def to_real_requirements(requirements: Iterable[str], cuda: str, matrix: Matrix) -> list[str]:
    """Return the requirements with each plain name replaced by its build for a CUDA version.

    For CUDA 12, ``cudf>=25`` becomes ``cudf-cu12>=25``, and ``numba-cuda`` becomes
    ``numba-cuda[cu12]``. A requirement that has no build for ``cuda`` is returned unchanged.
    """
    real = []
    for text in requirements:
        requirement = Requirement(text)
        variants = find_variants(requirement, matrix)
        variant = next((row for row in variants if is_in_series(cuda, row.cuda)), None)
        if variant:
            if requirement.name != variant.distribution or variant.extra:
                requirement.specifier &= variant.versions
            requirement.name = variant.distribution
            if variant.extra:
                requirement.extras.add(variant.extra)
        real.append(str(requirement) if variant else text)
    return real


def default_versions(requirement: Requirement, matrix: Matrix) -> str:
    """Return a specifier for the releases that may be chosen, unless a requirement rules them out.

    For ``flash-attn`` it is ``>=2``: version 1 runs on more GPUs, but has another interface.
    """
    package = matrix.package_named(requirement.name)
    if package is None or package.oldest_default is None:
        return ""
    versions = f">={package.oldest_default}"
    return versions if may_overlap(requirement.specifier, versions) else ""


def find_distribution_cuda(package: GpuPackage, distribution: str) -> str | None:
    """Return the major CUDA version in a distribution's name: 12 for ``cudf-cu12``."""
    if distribution == package.name:
        return None
    return next((row.cuda for row in package.variants if row.distribution == distribution), None)


def may_overlap(wanted: SpecifierSet, versions: str) -> bool:
    """Return False if the user's specifier clearly excludes every version in a row's range."""
    available = SpecifierSet(versions)
    both = wanted & available
    for clause in wanted:
        if clause.operator == "==" and "*" not in clause.version:
            return available.contains(clause.version, prereleases=True)
    lowest = max(lower_bounds(both), default=None)
    if lowest is None:
        return True
    # The second version is for a bound such as >1.0, which excludes itself.
    nearby = (str(lowest), f"{lowest.base_version}.0.0.1")
    is_inside = any(both.contains(version, prereleases=True) for version in nearby)
    return is_inside or any(clause.operator == "!=" for clause in both)
