"""Downloading a locked source package again, from the URL or the git commit in its lock entry."""

from pathlib import Path

from envbuild.indexes import git
from envbuild.indexes.http import HashMismatchError, HttpClient
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.source_archive import MAX_SOURCE_SIZE, move_to_cache, write_source_archive
from envbuild.model.lock import LockedFile
from envbuild.util.errors import UnavailableError
from envbuild.util.scratch_folders import scratch_folder


def download_direct_source(sdist: LockedFile, http: HttpClient, *, trusted: bool = True) -> Path:
    """Download a source package from its URL or git commit, and return its path in the cache.

    This contacts the URL in the lock, so the user must have given or allowed that URL. If
    ``trusted`` is false, a git repository's submodules are not fetched.
    """
    if not sdist.url:
        raise UnavailableError(
            f"The lock has {sdist.name} from a copy, {sdist.file}, which is not on this machine.",
            "Give --find-links the folder layers/built of its build context, or lock again.",
        )
    if not sdist.url.startswith("git+"):
        return http.download(sdist.url, sdist.file, sdist.sha256, MAX_SOURCE_SIZE)
    public_url, _, commit = sdist.url.removeprefix("git+").rpartition("@")
    repository_url = _restore_login(public_url, http.sources.wheel_urls)
    # The submodules of an untrusted repository could point to URLs that nobody has allowed.
    with (
        git.fetch_commit(repository_url, commit, http.sources, submodules=trusted) as checkout,
        scratch_folder() as folder,
    ):
        archive = folder / "archive"
        write_source_archive(checkout.members, archive)
        if sha256_of(archive) == sdist.sha256:
            return move_to_cache(archive, sdist.file)
    hint = None
    if ".gitmodules" in checkout.members and not trusted:
        hint = (
            "The submodules of an untrusted lock are not fetched. "
            f"Ask its author for {sdist.file}, and give --find-links its folder."
        )
    raise HashMismatchError(f"The files of {sdist.url} are not the ones that were locked.", hint)


def _restore_login(public_url: str, user_urls: tuple[str, ...]) -> str:
    """Add the login back to a git URL from a lock, since locks store URLs without logins.

    Return the URL in ``user_urls`` that names the same repository, or else ``public_url``.
    """
    for user_url in user_urls:
        url = user_url.removeprefix("git+")
        if git.git_url_without_login(url) == public_url:
            return url
    return public_url
