"""Find a locked file in the indexes and channels that are folders on this machine."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from envbuild.indexes import urls
from envbuild.indexes.index_pages import parse_html_page
from envbuild.indexes.settings import Sources
from envbuild.model.conda_package import CONDA_FORGE


def sha256_of(path: Path) -> str:
    """Return the SHA-256 digest of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_local_wheel(
    sources: Sources, package: str, file_name: str, sha256: str, variant: str | None = None
) -> Path | None:
    """Return the wheel or sdist with this name and hash, if a local index or folder has it.

    With a ``variant`` such as ``cu126``, a local mirror of PyTorch's index is searched as well.
    """
    index_urls = [sources.index_url, *sources.extra_index_urls]
    if variant:
        index_urls.append(sources.vendor_url(variant))
    locations = _local_paths([*sources.wheel_urls, *sources.find_links])
    locations += [folder / package / "index.html" for folder in _local_paths(index_urls)]
    for location in locations:
        for path, listed_sha256 in _list_candidates(location, file_name):
            if path.name != file_name or not path.is_file():
                continue
            # A listed hash saves reading gigabytes here. The build checks the real hash anyway.
            if (listed_sha256 or sha256_of(path)) == sha256:
                return path
    return None


def find_local_conda_package(
    sources: Sources, subdir: str, file_name: str, channel: str = CONDA_FORGE
) -> Path | None:
    """Return a conda package's file, if its channel is a local folder that has it."""
    url = sources.conda_channel
    if channel != CONDA_FORGE:
        url = sources.other_channels.find_url(channel)
    folder = urls.local_path(url or "")
    if folder and (folder / subdir / file_name).is_file():
        return folder / subdir / file_name
    return None


def _local_paths(locations: Sequence[str | None]) -> list[Path]:
    paths = [urls.local_path(url) for url in locations if url]
    return [path for path in paths if path]


def _list_candidates(location: Path, file_name: str) -> Iterator[tuple[Path, str | None]]:
    """Yield the path of each file that ``location`` may offer, and its SHA-256 if that is listed.

    ``location`` is a folder, an HTML index page, or a single wheel or sdist.
    """
    if location.is_dir():
        yield location / file_name, None
    elif location.name.endswith((".whl", ".tar", ".tar.gz", ".zip")):
        yield location, None
    elif location.is_file():
        for link in parse_html_page(location.read_bytes(), location.as_uri()):
            path = urls.local_path(link.url)
            if path:
                yield path, link.sha256
