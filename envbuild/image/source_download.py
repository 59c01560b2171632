"""Getting a locked source again from the URL or the commit that its entry names."""

from pathlib import Path

from envbuild.indexes import git, source_archive
from envbuild.indexes.http import Web, WrongFileError
from envbuild.indexes.local_folders import sha256_of
from envbuild.model.lock import Wheel
from envbuild.util import home
from envbuild.util.errors import UnavailableError


def own_source(file: Wheel, web: Web, *, trusted: bool = True) -> Path:
    """Its URL is contacted, so that must be the user's own or one that they have allowed."""
    if not file.url:
        raise UnavailableError(
            f"The lock has {file.name} from a copy, {file.file}, which is not on this machine.",
            "Name the folder layers/built of its context with --find-links, or lock afresh.",
        )
    if not file.url.startswith("git+"):
        return web.download(file.url, file.file, file.sha256, source_archive.MAX_SIZE)
    url, _, commit = file.url.removeprefix("git+").rpartition("@")
    given = (each.removeprefix("git+") for each in web.sources.wheel_urls)
    with_login = next((each for each in given if git.public_url(each) == url), url)
    # A stranger's submodules could lead anywhere, and nobody has allowed that.
    fetching = git.fetch_commit(with_login, commit, web.sources, submodules=trusted)
    with fetching as fetched, home.scratch() as folder:
        archive = folder / "archive"
        source_archive.write_archive(fetched.members, archive)
        if sha256_of(archive) == file.sha256:
            return source_archive.move_to_cache(archive, file.file)
    raise WrongFileError(
        f"The files of {file.url} are not the ones that were locked.",
        f"A stranger's submodules are not fetched. Ask for {file.file}, and give --find-links."
        if ".gitmodules" in fetched.members and not trusted
        else None,
    )
