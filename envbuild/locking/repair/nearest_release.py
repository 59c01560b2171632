"""Suggest other releases for the pins of GPU packages that do not run on the target."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import dropwhile

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envbuild.compatibility.overrides import apply_overrides
from envbuild.compatibility.resolver import IncompatibleError, resolve
from envbuild.compatibility.smallest_change import RequestChange
from envbuild.indexes.python_index import IndexFile, PackageIndexes
from envbuild.indexes.settings import Sources
from envbuild.locking.glibc import BASE_GLIBC
from envbuild.locking.gpu_packages.package_judge import PackageJudge
from envbuild.locking.gpu_packages.refusal import UnfitPackageError
from envbuild.locking.gpu_packages.release_walk import list_releases, walk_releases
from envbuild.locking.solvers.catalog import PackageCatalog
from envbuild.locking.solvers.interface import ConflictError
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version
from envbuild.model.image_system import ImageSystem
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.util.progress import Progress


def find_nearest_releases(
    error: UnfitPackageError,
    request: Request,
    try_lock: Callable[[RequestChange], Lock],
    sources: Sources,
    progress: Progress,
    matrix: Matrix,
) -> RequestChange:
    """Return an override that moves a pin behind ``error`` to the nearest release that works.

    ``try_lock`` locks the request with a change. The result is empty if no pin is to blame, or if
    no release runs. If other pins are in the way, it has the nearest release that runs by itself.
    """
    target = error.resolution.target
    system = ImageSystem(target.image_platform, BASE_GLIBC)
    catalog = PackageCatalog(PackageIndexes(sources), system, request.as_of, matrix)
    pins = _find_pinned_names(apply_overrides(request, matrix))
    fallback = RequestChange()
    unfit = {name: release.package.version for name, release in error.releases.items()}
    for name, version in {**unfit, **error.dependents}.items():
        package = matrix.package_named(name)
        spelling = name if name in pins or package is None else package.name
        if spelling not in pins:
            continue
        if name in unfit:
            ranges = _list_running_ranges(name, parse_version(version), target, catalog, progress)
        else:
            ranges = iter([f"<{version}", f">{version}"])
        for specifier in ranges:
            if name in unfit and fallback == RequestChange():
                fallback = RequestChange((f"{spelling}=={specifier.lstrip('<=>')}",))
            with suppress(ConflictError, IncompatibleError):
                lock = try_lock(RequestChange((f"{spelling}{specifier}",)))
                versions = {entry.name: entry.version for entry in lock.distributions}
                locked = lock.stack.packages.get(spelling) or versions.get(name)
                if locked:
                    return RequestChange((f"{spelling}=={locked}",))
    return fallback


def _find_pinned_names(request: Request) -> set[str]:
    lines = map(Requirement, (*request.requirements, *request.constraints))
    return {item.name for item in lines if item.specifier or item.url}


def _list_running_ranges(
    name: str, version: Version, target: Target, catalog: PackageCatalog, progress: Progress
) -> Iterator[str]:
    """Yield specifiers that start at the nearest older and newer releases that run."""
    matrix = catalog.matrix
    package = matrix.package_named(name)
    judge = PackageJudge(target.machines, None, [name], catalog.index, matrix)

    @cache
    def has_stack(release: Version) -> bool | None:
        """Return whether the matrix has a stack for a release, or None if it lacks the release."""
        if not (package and matrix.find_release(name, str(release))):
            return None
        request = Request(requirements=(f"{name}=={release}",))
        vendor = catalog.index.sources.vendor_allowed
        return resolve(request, target, vendor=vendor, matrix=matrix).compatible

    def find_first(ordered: list[IndexFile]) -> Version | None:
        possible = list(dropwhile(lambda file: has_stack(file.version) is False, ordered))
        if possible and has_stack(possible[0].version):
            return possible[0].version
        if package is None or package.kernels == "wheel":
            return walk_releases(name, possible, judge, progress.activity).found
        allowed = (file for file in possible if not judge.judge_by_matrix(name, file).problems)
        return next((file.version for file in allowed), None)

    def is_any_known_to_run(files: list[IndexFile]) -> bool:
        return any(has_stack(file.version) for file in files)

    files = list_releases(name, SpecifierSet(), None, catalog)
    older_files = [file for file in files if file.version < version]
    newer_files = [file for file in reversed(files) if file.version > version]
    # If the package has only gained the GPU since, reading its earliest wheels would be in vain.
    if is_any_known_to_run(older_files) or not is_any_known_to_run(newer_files):
        older = find_first(older_files)
        if older:
            yield f"<={older}"
    newer = find_first(newer_files)
    if newer:
        yield f"=={newer}"
        yield f">={newer}"
