"""Find the locked packages that a bundle must contain, because a recipient cannot download them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from envbuild.bundles.layout import CONTEXT_FOLDER, MAX_PACKAGES_SIZE
from envbuild.indexes import urls
from envbuild.indexes.local_folders import find_local_wheel
from envbuild.indexes.python_index import PackageIndexes
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import Matrix
from envbuild.model.lock import Lock, LockedFile
from envbuild.util.errors import UnavailableError

_MAX_LISTED = 10
_THREADS = 8


class BundledPackages(NamedTuple):
    """The package files to pack into a bundle, and warnings about packages that it cannot hold."""

    enclosed: dict[str, Path]
    """The files to pack, keyed by the path in the bundle at which its Dockerfile expects them."""
    warnings: list[str]


class _PackageAvailability(NamedTuple):
    """Where the recipient of a bundle can get a locked package file.

    If the file is not public and there is no local file to pack, the recipient cannot get it.
    """

    is_public: bool = False
    local_file: Path | None = None


def find_packages_to_bundle(lock: Lock, indexes: Sources, matrix: Matrix) -> BundledPackages:
    """Return the local package files to pack into a bundle, and warnings about missing packages.

    The smallest files are taken first, until the bundle's size limit is reached. Files from a
    private index are not packed, because the user may not be allowed to share them.
    """
    packages = lock.files_by_context_path
    with ThreadPoolExecutor(_THREADS) as pool:
        results = pool.map(_PackageLocator(lock, indexes).locate_package, packages.values())
        availability = dict(zip(packages, results, strict=True))

    missing = [
        package.name
        for path, package in packages.items()
        if not availability[path].is_public and not availability[path].local_file
    ]
    enclosed = {}
    local_projects = []
    total_size = 0
    for path, package in sorted(packages.items(), key=lambda item: item[1].size):
        local_file = availability[path].local_file
        if local_file is None:
            continue
        total_size += local_file.stat().st_size
        if total_size > MAX_PACKAGES_SIZE:
            missing.append(package.name)
            continue
        enclosed[CONTEXT_FOLDER + path] = local_file
        if package.recipe and package.recipe.origin == "local":
            local_projects.append(package.name)

    warnings = _list_replay_needs(lock, missing, indexes, matrix)
    if local_projects:
        names = ", ".join(local_projects)
        warnings.append(f"The bundle contains the source code of {names}, unedited.")
    return BundledPackages(enclosed, warnings)


class _PackageLocator:
    """Finds out whether the recipient of a bundle could download each of the lock's files."""

    def __init__(self, lock: Lock, indexes: Sources) -> None:
        self._lock = lock
        self._no_index = indexes.no_index
        self._named_wheels = Sources(wheel_urls=indexes.wheel_urls)
        self._folders = Sources(find_links=() if indexes.no_index else indexes.find_links)
        # An extra index in a local folder is assumed to be a copy of the main index.
        local_copies = tuple(filter(urls.local_path, indexes.extra_index_urls))
        self._main_index = PackageIndexes(
            replace(indexes, extra_index_urls=local_copies, find_links=(), first_index=False)
        )
        others = (*indexes.extra_index_urls, *indexes.find_links, *indexes.wheel_urls)
        self._has_other_servers = not all(map(urls.local_path, others))

    def locate_package(self, package: LockedFile) -> _PackageAvailability:
        """Find out whether a locked file is public. If it is not, look for a local copy to pack."""
        identity = package.name, package.file, package.sha256
        named_file = find_local_wheel(self._named_wheels, *identity)
        if named_file:
            return _PackageAvailability(local_file=named_file)
        local_file = find_local_wheel(self._folders, *identity)
        can_only_be_from_main_index = not local_file and not self._has_other_servers
        # With --no-index, the --find-links folder counts as the index. Its files are not packed,
        # and a warning says that a replay needs them.
        if package.url or self._no_index or can_only_be_from_main_index:
            return _PackageAvailability(is_public=True)
        if self._is_on_main_index(package):
            return _PackageAvailability(is_public=True)
        if local_file:
            return _PackageAvailability(local_file=local_file)
        is_from_vendor = self._lock.vendor_variant is not None and package.layer != "packages"
        return _PackageAvailability(is_public=is_from_vendor)

    def _is_on_main_index(self, package: LockedFile) -> bool:
        try:
            files = self._main_index.list_files(package.name)
        except UnavailableError:
            return False
        return any(
            file.name == package.file and file.sha256 in (None, package.sha256) for file in files
        )


def _list_replay_needs(
    lock: Lock, missing: list[str], indexes: Sources, matrix: Matrix
) -> list[str]:
    """Return a warning for each thing that the recipient needs for a replay but may not have.

    Examples are a custom base image and the packages in ``missing``, which are neither public nor
    in the bundle.
    """
    warnings = []
    if missing:
        names = ", ".join(missing[:_MAX_LISTED])
        if len(missing) > _MAX_LISTED:
            names += f" and {len(missing) - _MAX_LISTED} more"
        warnings.append(
            f"These packages are neither in the bundle nor on the main index: {names}. "
            "A replay needs --extra-index-url or --find-links."
        )
    if indexes.no_index:
        warnings.append(
            "The packages came from a folder. A replay needs an index or folder that has them."
        )
    if lock.base and not lock.uses_vendor_base(matrix):
        warnings.append(f"A replay needs the base image {lock.base}.")
    return warnings
