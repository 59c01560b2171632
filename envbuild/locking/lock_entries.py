"""Convert the files that a solver chose to the entries of a lock."""

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urldefrag

from envbuild.indexes import urls
from envbuild.indexes.http import HttpClient
from envbuild.indexes.local_folders import sha256_of
from envbuild.locking.solvers.interface import ChosenFile, ChosenFiles
from envbuild.matrix.tables import Matrix
from envbuild.model.lock import Layer, LockedFile
from envbuild.nvidia.packages import is_collectives_wheel, is_nvidia_library_wheel
from envbuild.util.errors import UnavailableError

_PARALLEL_DOWNLOADS = 8


def make_lock_entries(
    files: ChosenFiles,
    python: str,
    stack_packages: Collection[str],
    direct_urls: Mapping[str, str],
    http: HttpClient,
    matrix: Matrix,
) -> list[LockedFile]:
    """Return a lock entry for each file, with its hash, size and image layer.

    ``stack_packages`` are the packages that the frameworks need. ``direct_urls`` has the URL of
    each package that the user gave by URL.
    """

    def make_entry(name: str) -> LockedFile:
        layer = choose_layer(name, files[name], stack_packages, python, matrix)
        return make_lock_entry(name, files[name], layer, direct_urls.get(name), http)

    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        return list(pool.map(make_entry, files))


def make_lock_entry(
    name: str, file: ChosenFile, layer: Layer, direct_url: str | None, http: HttpClient
) -> LockedFile:
    """Return the lock entry of one file. ``direct_url`` is the URL that the user gave for it."""
    sha256, size = _get_hash_and_size(file, http)
    # A local path means nothing on another machine, and a query string is usually a token. Such
    # files are copied into the build context instead.
    public_url = None
    if direct_url and direct_url.startswith("http") and "?" not in direct_url:
        public_url = urldefrag(urls.without_credentials(direct_url)).url
    return LockedFile(name, file.version, file.file, sha256, size, layer, public_url)


def choose_layer(
    name: str,
    file: ChosenFile,
    stack_packages: Collection[str],
    python: str,
    matrix: Matrix,
) -> Layer:
    """Return the image layer for a file. Files that change less often go into lower layers.

    ``stack_packages`` names the frameworks and their dependencies.
    """
    if file.is_source:
        return "source"
    if name == "pip" and python == "2.7":
        return "pip"
    if is_nvidia_library_wheel(name, file.file, matrix) and (
        name in stack_packages or python == "2.7"
    ):
        return "collectives" if is_collectives_wheel(name, matrix) else "cuda"
    if name not in stack_packages:
        return "packages"
    # Users often pin NumPy and small pure-Python packages. That should not reinstall the framework.
    if name == "numpy" or file.file.endswith("-any.whl"):
        return "dependencies"
    return "framework"


def _get_hash_and_size(file: ChosenFile, http: HttpClient) -> tuple[str, int]:
    """Return a file's hash and size. Download the file only if its index gives no hash."""
    if file.sha256 and file.size is not None:
        return file.sha256, file.size
    if file.sha256 and not urls.local_path(file.url):
        try:
            return file.sha256, http.fetch_size(file.url) or 0
        except UnavailableError:
            # The size is used only for the progress bar and the disk space check.
            return file.sha256, 0
    path = http.download(file.url, file.file, None)
    return file.sha256 or sha256_of(path), path.stat().st_size
