"""Bringing every file of a stranger's lock to this machine, without running or unpacking any.

The lock is believed in nothing but names and hashes: the sources say where a file is, and how big.
"""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urldefrag

from envbuild.image.source_download import own_source
from envbuild.indexes import conda_forge, local_folders, urls
from envbuild.indexes.conda_forge import CondaPackage
from envbuild.indexes.http import Web, WrongFileError, cached
from envbuild.indexes.python_index import Index, vendor_index
from envbuild.indexes.settings import Sources
from envbuild.model.lock import Lock, Wheel
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.progress import Progress

_THREADS = 8


class UnapprovedUrlError(BadInputError):
    """The lock names URLs for wheels that the user's own sources lack."""

    def __init__(self, wanted: Sequence[str]) -> None:
        super().__init__(
            f"The lock takes wheels from outside your package sources: {', '.join(wanted)}",
            "Allow these URLs if you trust them, or give a folder of the wheels with --find-links.",
        )
        self.urls = tuple(wanted)


class _Download(NamedTuple):
    item: Wheel | CondaPackage
    urls: tuple[str, ...]
    """Those that may have it, best first."""
    size: int | None


def fetch_files(lock: Lock, sources: Sources, progress: Progress) -> dict[str, Path]:
    """Each locked file, checked against its hash, by its place in the context."""
    wanted: dict[str, Wheel | CondaPackage] = {**lock.places, **lock.conda_places}
    finder = _Finder(sources, lock.vendor_variant)
    progress.step("Finding the lock's files")
    with _pool(finder.web) as pool:
        found = dict(zip(wanted, pool.map(finder.find, wanted.values()), strict=True))
    missing = {place: how for place, how in found.items() if isinstance(how, _Download)}
    if nowhere := [download.item for download in missing.values() if not download.urls]:
        raise _lacking(nowhere)
    present = {place: path for place, path in found.items() if isinstance(path, Path)}
    return present | (_download_all(missing, finder.web, progress) if missing else {})


class _Finder:
    def __init__(self, sources: Sources, variant: str | None) -> None:
        # The hash decides, so it is safe to take a file from whichever index has it.
        self._sources, self._variant = replace(sources, first_index=False), variant
        self._indexes = [Index(self._sources)]
        if variant and sources.vendor_allowed and not sources.no_index:
            url = vendor_index(sources, variant)
            vendor = replace(sources, index_url=url, extra_index_urls=(), find_links=())
            self._indexes.append(Index(vendor))
        self.web = self._indexes[0].web

    def find(self, item: Wheel | CondaPackage) -> Path | _Download:
        if path := cached(item.file, item.sha256) or self._local(item):
            return path
        if isinstance(item, Wheel) and (item.url or "").startswith("git+"):
            allowed = item.url in self._sources.wheel_urls
            return (
                own_source(item, self.web, trusted=False) if allowed else _Download(item, (), None)
            )
        found = self._offers(item)
        remote = {url: size for url, size in found.items() if not urls.local_path(url)}
        size = next((size or self.web.size(url) for url, size in remote.items()), None)
        return _Download(item, tuple(remote), size)

    def _local(self, item: Wheel | CondaPackage) -> Path | None:
        if isinstance(item, Wheel):
            path = local_folders.find_wheel(
                self._sources, item.name, item.file, item.sha256, self._variant
            )
        else:
            path = local_folders.find_conda_package(self._sources, item.subdir, item.file)
        return path if path and local_folders.sha256_of(path) == item.sha256 else None

    def _offers(self, item: Wheel | CondaPackage) -> dict[str, int | None]:
        """The URLs that may be asked for a file, and its size where an index states it."""
        if isinstance(item, CondaPackage):
            return {conda_forge.package_url(item, self._sources): None}
        named = (url for url in self._sources.wheel_urls if not url.startswith("git+"))
        allowed = dict.fromkeys(url for url in named if _names(url, item))
        for index in self._indexes:
            if listed := {
                file.url: file.size
                for file in index.files(item.name)
                if file.name == item.file and file.sha256 in (None, item.sha256)
            }:
                return listed | {url: None for url in allowed if url not in listed}
        return dict(allowed)


def _names(url: str, wheel: Wheel) -> bool:
    """Whether one of the user's URLs is the lock's own, or ends in the same file."""
    return urls.file_name(url) == wheel.file or _bare(url) == _bare(wheel.url or "")


def _bare(url: str) -> str:
    return unquote(urldefrag(urls.without_credentials(url)).url)


def _download_all(missing: dict[str, _Download], web: Web, progress: Progress) -> dict[str, Path]:
    folder = home.cache_dir("files")
    total = sum(download.size or 0 for download in missing.values())
    home.require_space(folder, total, "Downloading the lock's files")
    # Those whose size nobody announced share half of the room that is left.
    unsized = sum(not download.size for download in missing.values())
    share = (shutil.disk_usage(folder).free - total) / 2 / max(unsized, 1)
    progress.step("Downloading the lock's files")
    paths, done = {}, 0
    with _pool(web) as pool:
        largest_first = sorted(missing.items(), key=lambda pair: -(pair[1].size or 0))
        jobs = {pool.submit(_download, d, d.size or share, web): p for p, d in largest_first}
        for job in as_completed(jobs):
            paths[jobs[job]], download = job.result(), missing[jobs[job]]
            done += download.size or 0
            progress.downloaded(download.item.name, done, total)
    return paths


def _download(download: _Download, limit: float, web: Web) -> Path:
    item = download.item
    for url in download.urls:
        try:
            # Where the first is another file of that name, its size says nothing of the next.
            size = limit if url == download.urls[0] else web.size(url) or limit
            home.require_space(home.cache_dir("files"), size, f"Downloading {item.file}")
            return web.download(url, item.file, item.sha256, size)
        except WrongFileError as error:
            wrong = error
    if isinstance(item, Wheel) and item.url and _bare(item.url) not in map(_bare, download.urls):
        raise UnapprovedUrlError([item.url])
    raise wrong


def _lacking(items: Sequence[Wheel | CondaPackage]) -> BadInputError | UnavailableError:
    named = [item.url if isinstance(item, Wheel) else None for item in items]
    if all(named):
        return UnapprovedUrlError([url for url in named if url])
    files = [item.file for item, url in zip(items, named, strict=True) if not url]
    more = f" and {len(files) - 3} more" if len(files) > 3 else ""
    return UnavailableError(
        f"The package sources lack {', '.join(files[:3])}{more}, with the hash in the lock.",
        "Name its source with --find-links or --extra-index-url.",
    )


@contextmanager
def _pool(web: Web) -> Iterator[ThreadPoolExecutor]:
    """After a failure or Ctrl-C, nobody should wait for the gigabytes that are on their way."""
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            yield pool
        except BaseException:
            web.abandon()
            pool.shutdown(cancel_futures=True)
            raise
