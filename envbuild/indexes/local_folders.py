"""Finding a locked file in the sources that are folders on this machine."""

import hashlib
import html
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urldefrag, urljoin

from envbuild.indexes import urls
from envbuild.indexes.settings import Sources


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_local_wheel(
    sources: Sources, name: str, file: str, sha256: str, variant: str | None = None
) -> Path | None:
    """The wheel with this name and hash, if a local source has it."""
    indexes = [
        sources.index_url,
        *sources.extra_index_urls,
        variant and sources.vendor_url(variant),
    ]
    pages = [folder / name / "index.html" for folder in _paths(indexes)]
    places = [*_paths([*sources.wheel_urls, *sources.find_links]), *pages]
    for place in places:
        for path, stated in _listed(place, file):
            # A stated hash saves reading gigabytes here; the build checks the real one anyway.
            if path.name == file and path.is_file() and (stated or sha256_of(path)) == sha256:
                return path
    return None


def find_local_conda_package(sources: Sources, subdir: str, file: str) -> Path | None:
    found = (folder / subdir / file for folder in _paths([sources.conda_channel]))
    return next((path for path in found if path.is_file()), None)


def _paths(found: Sequence[str | None]) -> list[Path]:
    return [path for url in found if url and (path := urls.local_path(url))]


def _listed(place: Path, file: str) -> Iterator[tuple[Path, str]]:
    """The files that a folder, a wheel or a page of links offers, with the hashes it states."""
    if place.is_dir():
        yield place / file, ""
    elif place.name.endswith((".whl", ".tar", ".tar.gz", ".zip")):
        yield place, ""
    elif place.is_file():
        for link in re.findall(r"""href=["']([^"']+)""", place.read_text("utf-8", "replace")):
            url, fragment = urldefrag(urljoin(place.as_uri(), html.unescape(link)))
            if path := urls.local_path(url):
                yield path, fragment[7:] if fragment.startswith("sha256=") else ""


find_wheel = find_local_wheel  # ALIAS
find_conda_package = find_local_conda_package  # ALIAS
