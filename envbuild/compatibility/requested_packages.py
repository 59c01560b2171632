"""Find the GPU packages in a request, and the known releases that satisfy a requirement."""

from functools import cache
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuild.compatibility.overrides import apply_overrides
from envbuild.compatibility.package_limits import find_loaded_cuda
from envbuild.compatibility.plain_names import default_versions, find_variants
from envbuild.compatibility.requested_frameworks import can_apply, find_owning_framework
from envbuild.matrix.package_schema import CudaVariant, GpuPackage, PackageRelease
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import lower_bounds, oldest_recent_release, parse_version
from envbuild.model.request import Request


class PackageBuild(NamedTuple):
    """One release of a GPU package, for one major CUDA version if it has a build for each."""

    package: GpuPackage
    distribution: str
    release: PackageRelease
    cuda: str | None
    """The major CUDA version that the image must have. None if any will do."""
    extra: str | None = None
    """The extra that selects that CUDA version."""

    @property
    def version(self) -> str:
        """The release's version."""
        return self.release.version

    @property
    def uses_image_cuda(self) -> bool:
        """Whether the image must have CUDA for it, because its wheel is not enough."""
        return self.cuda is not None or self.package.kernels in ("source", "run-time")

    @property
    def name(self) -> str:
        """The name to install it by, such as ``cudf-cu12`` or ``numba-cuda[cu12]``."""
        return f"{self.distribution}[{self.extra}]" if self.extra else self.distribution

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


def find_tracked_package(name: str, matrix: Matrix) -> GpuPackage | None:
    """Return the GPU package for a normalised name, if the matrix keeps rows for its releases."""
    # Frameworks come first, so that a request for one does not load the packages' files.
    if find_owning_framework(name, matrix):
        return None
    package = matrix.package_named(name)
    if package and package.oldest and name in package.distributions:
        return package
    return None


def find_requested_packages(request: Request, matrix: Matrix) -> list[Requirement]:
    """Return one requirement for each GPU package that a request names, with overrides applied.

    A package that is given as a file or a URL is left out, since the matrix cannot know that build.
    So is a part of a requested framework, such as triton beside torch.
    """
    request = apply_overrides(request, matrix)
    merged: dict[str, Requirement] = {}
    direct = set()
    requirements = [Requirement(text) for text in request.requirements]
    names = {requirement.name for requirement in requirements}
    for requirement in requirements:
        if not find_tracked_package(requirement.name, matrix):
            continue
        if matrix.find_tied_framework(requirement.name) in names:
            continue
        if not can_apply(requirement, request, matrix):
            continue
        if requirement.url or any("+" in clause.version for clause in requirement.specifier):
            direct.add(requirement.name)
        elif requirement.name not in merged:
            requirement.marker = None
            merged[requirement.name] = requirement
        elif requirement.marker is None:
            merged[requirement.name].specifier &= requirement.specifier
            merged[requirement.name].extras |= requirement.extras
    return [requirement for name, requirement in merged.items() if name not in direct]


@cache
def list_package_builds(
    requirement: Requirement, matrix: Matrix, *, include_old: bool = False
) -> list[PackageBuild]:
    """Return the known builds that satisfy a requirement: the newest CUDA first, then by version.

    ``include_old`` adds the releases that are normally chosen only if they are asked for.
    """
    package = matrix.package_named(requirement.name)
    assert package is not None
    specifier = requirement.specifier
    if not include_old:
        specifier = specifier & default_versions(requirement, matrix)
    variants = find_variants(requirement, matrix)
    builds = []
    for variant in variants:
        builds += _list_builds(package, variant.distribution, variant, specifier, matrix)
    names_variant = any(row.extra in requirement.extras for row in package.variants)
    if requirement.name == package.name and not names_variant:
        builds += _list_builds(package, package.name, None, specifier, matrix)
    return builds


def list_needed_extras(name: str, version: str, matrix: Matrix) -> set[str]:
    """Return the extra without which a release has no GPU dependencies, as sglang 0.4 has none."""
    package = matrix.package_named(name)
    release = matrix.find_release(name, version)
    if package and release and any(Requirement(text).marker for text in release.requires):
        return set(package.extras[:1])
    return set()


def may_be_newer_package(requirement: Requirement, matrix: Matrix) -> bool:
    """Return whether a requirement may be for a release that ``envbuild refresh`` would add."""
    if list_package_builds(requirement, matrix, include_old=True):
        return False
    every_build = list_package_builds(Requirement(requirement.name), matrix, include_old=True)
    if not every_build:
        return False
    oldest_recent = oldest_recent_release(build.version for build in every_build)
    return any(bound >= oldest_recent for bound in lower_bounds(requirement.specifier))


def _list_builds(
    package: GpuPackage,
    distribution: str,
    variant: CudaVariant | None,
    specifier: SpecifierSet,
    matrix: Matrix,
) -> list[PackageBuild]:
    builds = []
    for release in matrix.package_releases(distribution):
        if not specifier.contains(parse_version(release.version), prereleases=True):
            continue
        if variant and variant.covers(release.version):
            builds.append(PackageBuild(package, distribution, release, variant.cuda, variant.extra))
        elif not variant and not any(row.covers(release.version) for row in package.variants):
            cuda = find_loaded_cuda(distribution, release.version, matrix) or release.cuda
            builds.append(PackageBuild(package, distribution, release, cuda))
    return builds
