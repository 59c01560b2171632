"""What the Python indexes and wheel folders offer, and what those files say of themselves."""

import datetime
import json
import re
import sys
import tempfile
import threading
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from html.parser import HTMLParser
from typing import Any, NamedTuple
from urllib.parse import urldefrag, urljoin

import requests
from packaging.tags import Tag
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version
from uv import find_uv_bin

from envbuild.indexes import urls
from envbuild.indexes.http import HttpClient
from envbuild.indexes.settings import Sources
from envbuild.util import home
from envbuild.util.errors import UnavailableError
from envbuild.util.process import capture

JSON_PAGE = "application/vnd.pypi.simple.v1+json"
_ACCEPT = {"Accept": f"{JSON_PAGE}, text/html;q=0.1", "Accept-Encoding": "gzip"}
# Found once, beforehand: on Python 3.11 the search is not safe in threads.
_UV = find_uv_bin()
_OFFLINE = (
    *("pip", "compile", "--offline", "--no-config", "--no-cache", "--no-header"),
    f"--python={sys.executable}",
)


class IndexFile(NamedTuple):
    """A wheel, or a source distribution, which has no tags."""

    name: str
    url: str
    version: Version
    tags: frozenset[Tag]
    sha256: str | None = None
    size: int | None = None
    uploaded: datetime.date | None = None
    requires_python: str | None = None
    yanked: bool = False


class PackageIndexes:
    """Every source of wheels, as one."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.http = HttpClient(sources)
        self._listed: dict[str, list[IndexFile]] = {}
        self._link_pages: dict[str, list[dict[str, Any]]] = {}
        # Several solves run side by side, and should not each download the same page.
        self._mutexes: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def list_files(self, package: str) -> list[IndexFile]:
        """All files of a package, by its normalised name."""
        with self._mutexes[package]:
            if package not in self._listed:
                found: list[IndexFile] = []
                for root in self._roots:
                    if not (found and self.sources.first_index):
                        found += self.files_on_index(root, package)
                for place in self.sources.find_links:
                    found += _files_of(package, self._link_page(place))
                self._listed[package] = found
        return self._listed[package]

    def files_on_index(self, root: str, package: str) -> list[IndexFile]:
        """The files of a package on the one index at the URL ``root``."""
        try:
            entries = self._entries(f"{root.rstrip('/')}/{package}/", flat=False)
        except UnavailableError as error:
            if not _is_unknown_package(error, root):
                raise
            entries = []
        return list(_files_of(package, entries))

    def _link_page(self, place: str) -> list[dict[str, Any]]:
        with self._mutexes[place]:
            if place not in self._link_pages:
                self._link_pages[place] = self._entries(place, flat=True)
        return self._link_pages[place]

    @contextmanager
    def open_wheel(self, file: IndexFile) -> Iterator[zipfile.ZipFile]:
        """A wheel to read members from, without downloading the rest."""
        try:
            with self.http.open(file.url, file.size) as stream, zipfile.ZipFile(stream) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise UnavailableError(f"The index's {file.name} is damaged: {error}.") from error

    files = list_files  # ALIAS
    wheel = open_wheel  # ALIAS

    @property
    def web(self) -> HttpClient:  # ALIAS
        return self.http

    @cached_property
    def _roots(self) -> list[str]:
        if self.sources.no_index:
            return []
        return [*self.sources.extra_index_urls, self.sources.index_url or find_default_index_url()]

    def _entries(self, url: str, flat: bool) -> list[dict[str, Any]]:
        """A page's files, as the JSON form of the simple API gives them."""
        if path := urls.local_path(url):
            if flat and path.is_dir():
                return [{"filename": file.name, "url": file.as_uri()} for file in path.iterdir()]
            page = path / "index.html" if path.is_dir() else path
            return _links(page.read_bytes(), page.as_uri()) if page.is_file() else []
        with self.http.get(url, _ACCEPT) as response:
            content = self.http.body(response) if response.ok else b""
        if not content or "json" not in response.headers.get("Content-Type", ""):
            return _links(content, response.url)
        try:
            listed = json.loads(content)["files"]
            return [
                entry
                | {"filename": str(entry["filename"]), "url": _absolute(entry["url"], response.url)}
                for entry in listed
            ]
        except (ValueError, KeyError, TypeError) as error:
            place = self.sources.redact(url)
            raise UnavailableError(f"{place} does not answer like a package index.") from error


def _is_unknown_package(error: UnavailableError, root: str) -> bool:
    """Indexes on object storage, such as PyTorch's, answer 403 for a package that they lack.

    From any other index that was given a login, 403 means that the login was refused.
    """
    cause = error.__cause__
    response = cause.response if isinstance(cause, requests.HTTPError) else None
    if response is None or response.status_code != 403:
        return False
    is_pytorchs = re.search(r"/cu[0-9]+/?$", root) is not None
    return is_pytorchs or "Authorization" not in response.request.headers


def _files_of(package: str, entries: list[dict[str, Any]]) -> Iterator[IndexFile]:
    for entry in entries:
        name = entry["filename"]
        # Indexes also hold eggs, installers and names that follow no rule.
        with suppress(ValueError):
            if name.endswith(".whl"):
                owner, version, _, tags = parse_wheel_filename(name)
            else:
                (owner, version), tags = parse_sdist_filename(name), frozenset()
            day = entry.get("upload-time")
            if owner == package and "/" not in name:
                yield IndexFile(
                    name,
                    entry["url"],
                    version,
                    tags,
                    entry.get("hashes", {}).get("sha256"),
                    entry.get("size"),
                    datetime.date.fromisoformat(day[:10]) if day else None,
                    entry.get("requires-python"),
                    bool(entry.get("yanked")),
                )


def find_default_index_url() -> str:
    """The URL of uv's own default index."""
    output = capture([_UV, *_OFFLINE, "-", "--emit-index-url"], {})
    if found := re.search(r"^--index-url (\S+)", output.stdout, re.MULTILINE):
        return found[1]
    raise UnavailableError("uv names no default index.", "Name one with --index-url.")


def find_pytorch_index_url(sources: Sources, variant: str) -> str:
    """PyTorch's index for a variant: the user's mirror of it, or the one that uv would ask."""
    if mirror := sources.vendor_url(variant):
        return mirror
    with tempfile.NamedTemporaryFile("w", buffering=1, dir=home.cache_dir("work")) as wanted:
        wanted.write("torch\n")
        command = [_UV, *_OFFLINE, wanted.name, f"--torch-backend={variant}", "-v"]
        if found := re.search(rf"(https?://\S+/{variant})/torch/", capture(command, {}).stderr):
            return found[1]
    raise UnavailableError(f"uv names no index for {variant}.", "Name one with --torch-index.")


def _absolute(link: str, page: str) -> str:
    # A page may have thousands of links, and urljoin is the slowest part of reading it.
    return link if link.startswith("https://") else urljoin(page, link)


def _links(page: bytes, base: str) -> list[dict[str, Any]]:
    entries = []

    class Anchors(HTMLParser):
        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            given = dict(attrs)
            if tag == "a" and (link := given.get("href")):
                url, fragment = urldefrag(urljoin(base, link))
                entries.append(
                    {
                        "filename": urls.file_name(url),
                        "url": url,
                        "hashes": dict([fragment.split("=", 1)] if "=" in fragment else []),
                        "requires-python": given.get("data-requires-python"),
                        "upload-time": given.get("data-upload-time"),
                        "yanked": "data-yanked" in given,
                    }
                )

    Anchors().feed(page.decode("utf-8", "replace"))
    return entries


def wheel_metadata(archive: zipfile.ZipFile) -> str:
    """The text of a wheel's ``METADATA``."""
    pattern = re.compile(r"[^/]+\.dist-info/METADATA")
    name = next(filter(pattern.fullmatch, archive.namelist()), None)
    return archive.read(name).decode("utf-8", "replace") if name else ""


Index = PackageIndexes  # ALIAS
File = IndexFile  # ALIAS
default_index = find_default_index_url  # ALIAS
vendor_index = find_pytorch_index_url  # ALIAS
