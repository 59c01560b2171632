"""List the wheels and sdists that the Python indexes and find-links folders offer."""

import datetime
import re
import sys
import tempfile
import threading
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import NamedTuple

import requests
from packaging.tags import Tag
from packaging.utils import NormalizedName, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from envbuild.indexes import urls
from envbuild.indexes.http import HttpClient
from envbuild.indexes.index_pages import PageEntry, parse_html_page, parse_json_page
from envbuild.indexes.page_cache import PageCache
from envbuild.indexes.settings import Sources
from envbuild.util.errors import UnavailableError
from envbuild.util.paths import cache_dir
from envbuild.util.process import run_captured

JSON_PAGE = "application/vnd.pypi.simple.v1+json"
"""The media type of the JSON form of the simple API."""
_PAGE_HEADERS = {"Accept": f"{JSON_PAGE}, text/html;q=0.1", "Accept-Encoding": "gzip"}
# uv asks for 50 pages at once. Each new TLS connection costs more time than reading a page.
_PARALLEL_PAGES = 12
_UV_SEARCH_MUTEX = threading.Lock()


class IndexFile(NamedTuple):
    """A wheel or an sdist, as an index lists it."""

    name: str
    url: str
    version: Version
    tags: frozenset[Tag]
    """The wheel's compatibility tags. The set is empty for an sdist."""
    sha256: str | None = None
    size: int | None = None
    uploaded: datetime.date | None = None
    requires_python: str | None = None
    yanked: bool = False


class PackageIndexes:
    """Searches all configured Python indexes and find-links locations together.

    Each page is downloaded once. Several threads can use the same object.
    """

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.http = HttpClient(sources)
        self._files_by_package: dict[str, list[IndexFile]] = {}
        self._find_links_pages: dict[str, list[PageEntry]] = {}
        # Solves run in parallel, and should not each download the same page.
        self._mutexes: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._page_slots = threading.Semaphore(_PARALLEL_PAGES)
        self.pages = sources.page_cache or PageCache()

    def list_files(self, package: str) -> list[IndexFile]:
        """Return all files of a package, given its normalised name."""
        with self._mutexes[package]:
            if package not in self._files_by_package:
                files: list[IndexFile] = []
                for index_url in self.index_urls:
                    files += self.files_on_index(index_url, package)
                    if files and self.sources.first_index:
                        break
                for location in self.sources.find_links:
                    files += _parse_files(package, self._read_find_links(location))
                self._files_by_package[package] = files
        return self._files_by_package[package]

    def files_on_index(self, index_url: str, package: str) -> list[IndexFile]:
        """Return the files of a package on one index."""
        url = f"{index_url.rstrip('/')}/{package}/"
        if url in self.pages.files:
            return self.pages.files[url]
        try:
            entries = self._read_page(url)
        except UnavailableError as error:
            if _means_unknown_package(error, index_url):
                return []
            raise
        files = _parse_files(package, entries)
        if not urls.local_path(url):
            self.pages.files[url] = files
        return files

    @contextmanager
    def open_wheel(self, file: IndexFile) -> Iterator[zipfile.ZipFile]:
        """Open a wheel on an index. Only the members that are read are downloaded."""
        try:
            with self.http.open(file.url, file.size) as stream, zipfile.ZipFile(stream) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise UnavailableError(f"The index's {file.name} is damaged: {error}.") from error

    @cached_property
    def index_urls(self) -> list[str]:
        """The indexes in the order in which uv searches them. The default index is the last."""
        if self.sources.no_index:
            return []
        return [*self.sources.extra_index_urls, self.sources.index_url or find_default_index_url()]

    def _read_find_links(self, location: str) -> list[PageEntry]:
        with self._mutexes[location]:
            if location not in self._find_links_pages:
                path = urls.local_path(location)
                if path and path.is_dir():
                    entries = [PageEntry(f.name, f.as_uri()) for f in path.iterdir()]
                else:
                    entries = self._read_page(location)
                self._find_links_pages[location] = entries
        return self._find_links_pages[location]

    def _read_page(self, url: str) -> list[PageEntry]:
        """Return the files that an index page lists, or an empty list if there is no such page."""
        path = urls.local_path(url)
        if path:
            page = path / "index.html" if path.is_dir() else path
            return parse_html_page(page.read_bytes(), page.as_uri()) if page.is_file() else []
        with self._page_slots, self.http.get(url, _PAGE_HEADERS) as response:
            content = self.http.read_body(response) if response.ok else b""
        if self.index_urls and url.startswith(self.index_urls[-1]):
            may_cache = re.search("max-age=[1-9]", response.headers.get("Cache-Control", ""))
            self.pages.uncacheable_pages += not may_cache
        if not content or "json" not in response.headers.get("Content-Type", ""):
            return parse_html_page(content, response.url)
        try:
            return parse_json_page(content, response.url)
        except ValueError as error:
            shown = self.sources.redact(url)
            raise UnavailableError(f"{shown} does not answer like a package index.") from error


def _means_unknown_package(error: UnavailableError, index_url: str) -> bool:
    """Return whether an error is an HTTP 403 that only means "this index has no such package".

    Indexes on object storage, such as PyTorch's, answer 403 where other indexes answer 404. But if
    a login was sent to an index other than PyTorch's, 403 means that the login was refused.
    """
    cause = error.__cause__
    response = cause.response if isinstance(cause, requests.HTTPError) else None
    if response is None or response.status_code != 403:
        return False
    is_pytorch_index = re.search(r"/cu[0-9]+/?$", index_url) is not None
    return is_pytorch_index or "Authorization" not in response.request.headers


def _parse_files(package: str, entries: list[PageEntry]) -> list[IndexFile]:
    """Return those of a page's entries that are wheels or sdists of the package."""
    files = []
    for entry in entries:
        file_name = entry.filename
        try:
            if file_name.endswith(".whl"):
                # A page can list thousands of wheels, which repeat these two parts of their names.
                stem = file_name.rsplit("-", 3)[0]
                name, version = _parse_wheel_stem(stem)
                tags = _parse_wheel_tags(file_name.removeprefix(stem))
            else:
                name, version = parse_sdist_filename(file_name)
                tags = frozenset()
            upload_time = entry.upload_time
            uploaded = datetime.date.fromisoformat(upload_time[:10]) if upload_time else None
        except ValueError:
            # Indexes also list eggs, installers and files with malformed names.
            continue
        if name == package and "/" not in file_name:
            details = (entry.sha256, entry.size, uploaded, entry.requires_python)
            files.append(
                IndexFile(file_name, entry.url, version, tags, *details, bool(entry.yanked))
            )
    return files


@cache
def _parse_wheel_stem(stem: str) -> tuple[NormalizedName, Version]:
    return parse_wheel_filename(f"{stem}-py3-none-any.whl")[:2]


@cache
def _parse_wheel_tags(suffix: str) -> frozenset[Tag]:
    return parse_wheel_filename(f"name-0{suffix}")[3]


@cache
def find_uv() -> str:
    """Return the path of the uv program that is installed with envbuild."""
    # Imported here, because the offline kit verifies images without uv.
    from uv import find_uv_bin

    # uv's search uses sysconfig, whose first use is not thread-safe on Python 3.11.
    with _UV_SEARCH_MUTEX:
        return find_uv_bin()


def find_default_index_url() -> str:
    """Ask uv for the URL of its default index."""
    output = run_captured(_offline_uv_command("-", "--emit-index-url"), {}).stdout
    match = re.search(r"^--index-url (\S+)", output, re.MULTILINE)
    if not match:
        raise UnavailableError("uv reports no default index.", "Give one with --index-url.")
    return match[1]


def find_pytorch_index_url(sources: Sources, variant: str) -> str:
    """Return the URL of PyTorch's index for a CUDA variant such as ``cu126``.

    Use the user's mirror if there is one. Otherwise, ask uv for the public URL.
    """
    mirror = sources.vendor_url(variant)
    if mirror:
        return mirror
    # uv has no command that prints this URL, but it logs the page that it would have requested.
    with tempfile.NamedTemporaryFile("w", dir=cache_dir("work")) as requirements:
        requirements.write("torch\n")
        requirements.flush()
        command = _offline_uv_command(requirements.name, f"--torch-backend={variant}", "-v")
        log = run_captured(command, {}).stderr
    match = re.search(rf"(https?://\S+/{variant})/torch/", log)
    if not match:
        message = f"uv knows no PyTorch index for {variant}."
        raise UnavailableError(message, "Give one with --torch-index.")
    return match[1]


def _offline_uv_command(*arguments: str) -> list[str]:
    options = ["--offline", "--no-config", "--no-cache", "--no-header"]
    return [find_uv(), "pip", "compile", *options, f"--python={sys.executable}", *arguments]
