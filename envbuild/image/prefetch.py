"""Download every file of an untrusted lock, without running or unpacking any of them.

The lock is trusted only for file names and hashes. Each file's URL and size come from the user's
own indexes.
"""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urldefrag

from envbuild.image.source_download import download_direct_source
from envbuild.indexes import urls
from envbuild.indexes.conda_forge import conda_package_url
from envbuild.indexes.http import HashMismatchError, HttpClient, find_cached_download
from envbuild.indexes.local_folders import find_local_conda_package, find_local_wheel, sha256_of
from envbuild.indexes.python_index import PackageIndexes, find_pytorch_index_url
from envbuild.indexes.settings import Sources
from envbuild.model.conda_package import CondaPackage
from envbuild.model.lock import Lock, LockedFile
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.paths import cache_dir, require_free_space
from envbuild.util.progress import Progress

_THREADS = 8
_MAX_FILES_IN_MESSAGE = 3

_Package = LockedFile | CondaPackage


class UnapprovedUrlError(BadInputError):
    """The lock needs wheels from URLs that the user has not allowed."""

    def __init__(self, unapproved_urls: Sequence[str]) -> None:
        url_list = ", ".join(unapproved_urls)
        super().__init__(
            f"The lock takes wheels from outside your package indexes: {url_list}",
            "Allow these URLs if you trust them, or give a folder of the wheels with --find-links.",
        )
        self.urls = tuple(unapproved_urls)


class _PendingDownload(NamedTuple):
    """A locked file that is not on this machine yet."""

    package: _Package
    urls: tuple[str, ...]
    """The URLs to try, best first. Empty if none of the user's indexes or URLs has the file."""
    size: int | None
    """The file's size in bytes according to the first URL, or None if it is unknown."""


def prefetch_locked_files(lock: Lock, sources: Sources, progress: Progress) -> dict[str, Path]:
    """Return a hash-checked local copy of each locked file, by its path in the build context."""
    packages: dict[str, _Package] = {**lock.files_by_context_path, **lock.conda_by_context_path}
    finder = LockedFileFinder(sources, lock.vendor_variant)
    progress.step("Finding the lock's files")
    with _cancellable_pool(finder.http) as pool:
        results = list(pool.map(finder.find, packages.values()))
    paths = {}
    pending = {}
    for context_path, result in zip(packages, results, strict=True):
        if isinstance(result, Path):
            paths[context_path] = result
        else:
            pending[context_path] = result
    unavailable = [download.package for download in pending.values() if not download.urls]
    if unavailable:
        raise _unavailable_files_error(unavailable)
    if pending:
        paths |= _download_all(pending, finder.http, progress)
    return paths


class LockedFileFinder:
    """Looks for locked files in the cache, in local folders and on the user's indexes."""

    def __init__(self, sources: Sources, vendor_variant: str | None) -> None:
        # The hash is checked, so it is safe to take a file from whichever index has it.
        self._sources = replace(sources, first_index=False)
        self._vendor_variant = vendor_variant
        self._indexes = [PackageIndexes(self._sources)]
        if vendor_variant and sources.vendor_allowed and not sources.no_index:
            vendor_url = find_pytorch_index_url(sources, vendor_variant)
            vendor_only = replace(sources, index_url=vendor_url, extra_index_urls=(), find_links=())
            self._indexes.append(PackageIndexes(vendor_only))
        self.http = self._indexes[0].http

    def find(self, package: _Package) -> Path | _PendingDownload:
        """Return the file's path on this machine, or else where it can be downloaded."""
        path = find_cached_download(package.file, package.sha256) or self._find_local(package)
        if path:
            return path
        if isinstance(package, LockedFile) and package.url and package.url.startswith("git+"):
            if package.url in self._sources.wheel_urls:
                return download_direct_source(package, self.http, trusted=False)
            return _PendingDownload(package, (), None)
        sizes_by_url = self._find_candidate_urls(package)
        remote_urls = tuple(url for url in sizes_by_url if not urls.local_path(url))
        size = None
        if remote_urls:
            size = sizes_by_url[remote_urls[0]] or self.http.fetch_size(remote_urls[0])
        return _PendingDownload(package, remote_urls, size)

    def _find_local(self, package: _Package) -> Path | None:
        if isinstance(package, LockedFile):
            path = find_local_wheel(
                self._sources, package.name, package.file, package.sha256, self._vendor_variant
            )
        else:
            path = find_local_conda_package(
                self._sources, package.subdir, package.file, package.channel
            )
        return path if path and sha256_of(path) == package.sha256 else None

    def _find_candidate_urls(self, package: _Package) -> dict[str, int | None]:
        """Return the allowed URLs for a file, best first, with the size if an index states it."""
        if isinstance(package, CondaPackage):
            return {conda_package_url(package, self._sources): None}
        candidates: dict[str, int | None] = {}
        for index in self._indexes:
            for file in index.list_files(package.name):
                if file.name == package.file and file.sha256 in (None, package.sha256):
                    candidates[file.url] = file.size
            if candidates:
                break
        for url in self._sources.wheel_urls:
            if not url.startswith("git+") and _is_url_for_wheel(url, package):
                candidates.setdefault(url, None)
        return candidates


def _is_url_for_wheel(url: str, wheel: LockedFile) -> bool:
    """Return whether a URL ends in the wheel's file name, or equals the wheel's URL in the lock."""
    if urls.file_name(url) == wheel.file:
        return True
    return _normalize_url(url) == _normalize_url(wheel.url or "")


def _normalize_url(url: str) -> str:
    return unquote(urldefrag(urls.without_credentials(url)).url)


def _download_all(
    pending: dict[str, _PendingDownload], http: HttpClient, progress: Progress
) -> dict[str, Path]:
    cache = cache_dir("files")
    total_size = sum(download.size or 0 for download in pending.values())
    require_free_space(cache, total_size, "Downloading the lock's files")
    # The files of unknown size may together fill half of the remaining space.
    unknown_count = sum(1 for download in pending.values() if not download.size)
    default_max_size = (shutil.disk_usage(cache).free - total_size) / 2 / max(unknown_count, 1)
    progress.step("Downloading the lock's files")
    paths = {}
    downloaded_size = 0
    with _cancellable_pool(http) as pool:
        futures = {}
        largest_first = sorted(pending, key=lambda path: pending[path].size or 0, reverse=True)
        for context_path in largest_first:
            download = pending[context_path]
            future = pool.submit(_download_file, download, download.size or default_max_size, http)
            futures[future] = context_path
        for future in as_completed(futures):
            context_path = futures[future]
            paths[context_path] = future.result()
            download = pending[context_path]
            downloaded_size += download.size or 0
            progress.downloaded(download.package.name, downloaded_size, total_size)
    return paths


def _download_file(download: _PendingDownload, max_size: float, http: HttpClient) -> Path:
    """Try each URL until one gives a file with the locked hash."""
    package = download.package
    for url in download.urls:
        try:
            size = max_size
            if url != download.urls[0]:
                # The first URL had a different file of this name, so its size does not apply.
                size = http.fetch_size(url) or max_size
            require_free_space(cache_dir("files"), size, f"Downloading {package.file}")
            return http.download(url, package.file, package.sha256, size)
        except HashMismatchError as error:
            last_mismatch = error
    tried_urls = [_normalize_url(url) for url in download.urls]
    if (
        isinstance(package, LockedFile)
        and package.url
        and _normalize_url(package.url) not in tried_urls
    ):
        raise UnapprovedUrlError([package.url])
    raise last_mismatch


def _unavailable_files_error(packages: Sequence[_Package]) -> BadInputError | UnavailableError:
    unapproved_urls = []
    missing_files = []
    for package in packages:
        if isinstance(package, LockedFile) and package.url:
            unapproved_urls.append(package.url)
        else:
            missing_files.append(package.file)
    if not missing_files:
        return UnapprovedUrlError(unapproved_urls)
    names = ", ".join(missing_files[:_MAX_FILES_IN_MESSAGE])
    if len(missing_files) > _MAX_FILES_IN_MESSAGE:
        names += f" and {len(missing_files) - _MAX_FILES_IN_MESSAGE} more"
    return UnavailableError(
        f"The package indexes lack {names}, with the hash in the lock.",
        "Say where to find it with --find-links or --extra-index-url.",
    )


@contextmanager
def _cancellable_pool(http: HttpClient) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool that stops its downloads at once after an error or Ctrl-C."""
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            yield pool
        except BaseException:
            http.cancel_transfers()
            pool.shutdown(cancel_futures=True)
            raise
