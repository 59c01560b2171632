"""Get locked Debian packages from the cache, the mirror or a snapshot archive, in that order."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from envbuild.indexes.debian.default_mirror import read_base_image_mirror
from envbuild.indexes.debian.mirrors import NoMirrorError, find_debian_mirror, make_mirror_client
from envbuild.indexes.debian.release import choose_mirror_hint
from envbuild.indexes.http import HashMismatchError, HttpClient, find_cached_download
from envbuild.indexes.settings import Sources
from envbuild.model.debian_file import DebianFile
from envbuild.util.errors import UnavailableError
from envbuild.util.paths import cache_dir, require_free_space
from envbuild.util.progress import SILENT, Progress, human_size

_THREADS = 8
_MAX_NAMES_IN_MESSAGE = 3
# Servers that are backed by a bucket answer 403 for a file that they lack.
_NOT_FOUND = (": 404 ", ": 403 ", ": 410 ")


class DroppedPackagesError(UnavailableError):
    """The mirror has replaced locked packages with newer versions, and nothing else has them."""

    def __init__(self, packages: Sequence[DebianFile], *, has_snapshot: bool) -> None:
        shown = packages[:_MAX_NAMES_IN_MESSAGE]
        names = ", ".join(f"{package.name} {package.version}" for package in shown)
        if len(packages) > len(shown):
            names += f" and {len(packages) - len(shown)} more"
        elsewhere = "the cache or the snapshot archive" if has_snapshot else "the cache"
        super().__init__(
            f"The lock pins {names}, which the Debian mirror no longer has, nor does {elsewhere}.",
            "Run `envbuild lock --upgrade` (or add --upgrade) to move to the current versions. "
            "To keep the locked ones, name a snapshot archive in ENVBUILD_APT_SNAPSHOT.",
        )
        self.names = [package.name for package in packages]


def download_debian_files(
    packages: Iterable[DebianFile], sources: Sources, progress: Progress = SILENT
) -> dict[DebianFile, Path]:
    """Return a hash-checked copy of each package in the download cache, in the given order."""
    paths = {package: find_cached_download(package.file, package.sha256) for package in packages}
    missing = [package for package, path in paths.items() if not path]
    if missing:
        size = human_size(sum(package.size for package in missing))
        progress.step(f"Downloading Debian's packages ({size})")
        paths |= _download_missing(missing, sources)
    return {package: path for package, path in paths.items() if path}


def _download_missing(packages: Sequence[DebianFile], sources: Sources) -> dict[DebianFile, Path]:
    mirror = find_debian_mirror(sources)
    if not mirror.main and not mirror.snapshot:
        raise NoMirrorError
    total_size = sum(package.size for package in packages)
    require_free_space(cache_dir("files"), total_size, "Downloading Debian's packages")
    http = make_mirror_client(mirror, sources)
    paths: dict[DebianFile, Path] = {}

    def download_all(urls: dict[DebianFile, list[str]]) -> None:
        with ThreadPoolExecutor(_THREADS) as pool:
            try:
                results = pool.map(lambda each: _download_first(each, urls[each], http), urls)
                for package, path in zip(urls, results, strict=True):
                    if path:
                        paths[package] = path
            except BaseException:
                http.cancel_transfers()
                pool.shutdown(cancel_futures=True)
                raise

    roots = {"debian": mirror.main, "debian-security": mirror.security}
    download_all(
        {
            package: [f"{roots[package.archive]}/{quote(package.path)}"]
            for package in packages
            if roots[package.archive]
        }
    )
    dropped = [package for package in packages if package not in paths]
    snapshot = (mirror.snapshot or read_base_image_mirror(sources).snapshot) if dropped else None
    if snapshot:
        download_all({package: _list_snapshot_urls(package, snapshot) for package in dropped})
        dropped = [package for package in packages if package not in paths]
    if dropped and not all(roots[package.archive] for package in dropped):
        raise UnavailableError(
            "The lock pins security updates, and no mirror of Debian's security archive is known.",
            "Name one in ENVBUILD_APT_SECURITY_MIRROR, or run `envbuild lock --upgrade`.",
        )
    if dropped:
        raise DroppedPackagesError(dropped, has_snapshot=bool(snapshot))
    return paths


def _list_snapshot_urls(package: DebianFile, snapshot: str) -> list[str]:
    path = quote(package.path)
    return [f"{snapshot}/{package.archive}/{date}/{path}" for date in package.snapshot_dates]


def _download_first(package: DebianFile, urls: Sequence[str], http: HttpClient) -> Path | None:
    """Download a package from the first URL that has it. Return None if none has."""
    for url in urls:
        try:
            return http.download(url, package.file, package.sha256, package.size)
        except HashMismatchError as error:
            hint = f"{error.hint} If the lock was edited, run `envbuild lock --upgrade`."
            raise HashMismatchError(error.message, hint) from error
        except UnavailableError as error:
            if not any(status in error.message for status in _NOT_FOUND):
                raise UnavailableError(error.message, choose_mirror_hint(error)) from error
    return None
