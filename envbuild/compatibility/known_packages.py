"""List the releases of GPU packages that envbuild knows, for ``envbuild list``."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.package_search import PackageSearch, PackageStack
from envbuild.compatibility.package_targets import list_package_capabilities
from envbuild.compatibility.requested_packages import (
    PackageBuild,
    find_tracked_package,
    list_package_builds,
)
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version
from envbuild.model.request import Request
from envbuild.model.requirement import parse_requirement
from envbuild.model.target import Machine, Target
from envbuild.model.verdict import combine_verdicts
from envbuild.util.errors import BadInputError


class KnownPackage(NamedTuple):
    """One build of a GPU package, with the best stack for it."""

    build: PackageBuild
    best: PackageStack
    search: PackageSearch
    machines: tuple[Machine, ...]

    def list_capabilities(self) -> tuple[str, ...]:
        """Return the compute capabilities that the stack runs on."""
        return list_package_capabilities(self.search, self.best)

    @property
    def notes(self) -> list[str]:
        """Short remarks on how the build is installed, and on how well it fits the machines."""
        candidate = self.best.candidate
        own = self.search.judge(self.best.choice, self.machines, candidate.cuda)
        verdict = combine_verdicts([own, candidate.verdict])
        notes = []
        if self.build.package.kernels == "source":
            notes.append("built from source")
        if candidate.from_vendor:
            notes.append("vendor's index")
        if verdict.ptx_warnings:
            notes.append("partly PTX or missing kernels")
        if verdict.fault_warnings:
            notes.append("known fault")
        if verdict.driver_warnings:
            kind = "forward" if candidate.compat else "minor-version"
            notes.append(f"{kind} compatibility")
        return notes


def split_package_names(
    names: Sequence[str], matrix: Matrix
) -> tuple[list[str], list[Requirement]]:
    """Separate the GPU packages among ``names`` from the other names. Return the others first."""
    others = []
    packages = []
    for text in names:
        requirement = parse_requirement(text)
        if find_tracked_package(requirement.name, matrix):
            packages.append(requirement)
        elif not matrix.framework_named(requirement.name) and matrix.package_named(
            requirement.name
        ):
            raise BadInputError(
                f"envbuild keeps no list of the releases of {requirement.name}.",
                "`envbuild lock` judges it for a GPU.",
            )
        else:
            others.append(text)
    return others, packages


def list_known_packages(
    requirements: Sequence[Requirement],
    request: Request,
    target: Target,
    *,
    vendor: bool,
    matrix: Matrix,
) -> Iterator[KnownPackage]:
    """Yield the builds that fit the request's options and the target, newest first."""
    for requirement in requirements:
        builds = list_package_builds(requirement, matrix, include_old=True)
        for build in sorted(builds, key=lambda each: parse_version(each.version), reverse=True):
            extras = sorted(requirement.extras | ({build.extra} if build.extra else set()))
            pin = f"{build.distribution}[{','.join(extras)}]=={build.version}"
            pinned = structs.replace(request, requirements=(pin,))
            search = PackageSearch(pinned, vendor=vendor, matrix=matrix)
            best = search.find_best(target.machines)
            if best:
                yield KnownPackage(build, best, search, target.machines)
