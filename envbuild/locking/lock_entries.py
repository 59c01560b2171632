"""A chosen file as an entry of the lock."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from urllib.parse import urldefrag

from envbuild.indexes import urls
from envbuild.indexes.http import Web
from envbuild.indexes.local_folders import sha256_of
from envbuild.locking.solvers.query import Found
from envbuild.model.lock import Layer, Wheel
from envbuild.util.errors import UnavailableError


def entry(name: str, found: Found, layer: Layer, named_url: str | None, web: Web) -> Wheel:
    sha256, size = _measure(found, web)
    # The user's own URL stays. A path on this machine would mean nothing on another, and a
    # query is most often a token: those files travel in the context.
    url = named_url or ""
    public = url.startswith("http") and "?" not in url
    kept = urldefrag(urls.without_credentials(url)).url if public else None
    return Wheel(name, found.version, found.file, sha256, size, layer, kept)


def cudnn_of(wheels: Iterable[Wheel]) -> str | None:
    """The release of cuDNN that NVIDIA's wheel among these holds."""
    found = next((w for w in wheels if re.fullmatch(r"nvidia-cudnn-cu\d+", w.name)), None)
    return ".".join(found.version.split(".")[:3]) if found else None


def is_library(name: str, file: str) -> bool:
    """Whether a wheel is one of NVIDIA's that serves every Python."""
    return name.startswith("nvidia-") and "-py3-none-" in file and not file.endswith("-any.whl")


def layer_of(name: str, found: Found, shared: Collection[str], python: str) -> Layer:
    """The layer for a file: the fewer reasons it has to change, the lower it lies."""
    if found.is_source:
        return "source"
    if name == "pip" and python == "2.7":
        return "pip"
    pure = found.file.endswith("-any.whl")
    if is_library(name, found.file) and (name in shared or python == "2.7"):
        return "collectives" if re.match(r"nvidia-(nccl|nvshmem)", name) else "cuda"
    if name not in shared:
        return "packages"
    # Users pin NumPy and the small pure packages; that should not reinstall the framework.
    return "dependencies" if pure or name == "numpy" else "framework"


def _measure(found: Found, web: Web) -> tuple[str, int]:
    """A file's hash and size, from the file itself where its index does not state them."""
    if found.sha256 and found.size is not None:
        return found.sha256, found.size
    if found.sha256 and not urls.local_path(found.url):
        # The size only serves the progress bar and the disk check.
        with suppress(UnavailableError), web.get(found.url) as response:
            return found.sha256, int(response.headers.get("Content-Length", 0))
        return found.sha256, 0
    path = web.download(found.url, found.file, None)
    return found.sha256 or sha256_of(path), path.stat().st_size
