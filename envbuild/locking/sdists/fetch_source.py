"""Copy a source package from a folder, an archive or git to the cache, and read its metadata."""

import re
import shutil
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.indexes import git, source_archive, urls
from envbuild.indexes.http import HttpClient
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.settings import Sources
from envbuild.locking.sdists.local_packages import (
    BUILD_FILES,
    PackageFiles,
    collect_folder_files,
    remove_private_files,
)
from envbuild.locking.sdists.source_description import (
    NoBuildScriptError,
    SourceDescription,
    describe_source,
    normalise_version,
)
from envbuild.locking.sdists.source_package import SourcePackage
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import UNKNOWN_VERSION
from envbuild.model.direct_requirement import UNNAMED_PREFIX, DirectReference
from envbuild.model.lock import SourceOrigin
from envbuild.projects.metadata.source_files import read_archive_files, read_member_files
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.scratch_folders import scratch_folder
from envbuild.util.secret_files import strip_url_secrets

# Cached locks contain notes that start like this, and update_source_notes must find them.
_PRIVATE_FILES_NOTE_START = "{name} is built without "
_GZIP_MAGIC = b"\x1f\x8b"


class FetchedSource(NamedTuple):
    """A source package that has been copied to the cache."""

    name: str
    package: SourcePackage
    notes: tuple[str, ...] = ()
    """Warnings to record in the lock, such as that files with credentials were left out."""


def fetch_source(
    requirement: Requirement,
    direct: DirectReference,
    include: Collection[str],
    http: HttpClient,
    matrix: Matrix,
) -> FetchedSource:
    """Copy the source package that a requirement names to the cache, and read its metadata.

    ``direct`` is the requirement's parsed path or URL. ``include`` has the files given with
    ``--include``, which are copied from a folder even if git ignores them.
    """
    if direct.kind == "git":
        return _fetch_git_commit(requirement, direct, http.sources, matrix)
    path = urls.local_path(direct.location)
    if path:
        return copy_local_source(requirement, direct, path, include, matrix)
    try:
        path = http.download(
            urls.parse_location(direct.location), "source", None, source_archive.MAX_SOURCE_SIZE
        )
    except UnavailableError as error:
        # A query string is usually a token.
        message = re.sub(r"\?[^\s:]+", "", error.message)
        raise UnavailableError(message, "Check the URL, the network and the proxy.") from None
    return _copy_archive(requirement, direct, path, matrix)


def copy_local_source(
    requirement: Requirement,
    direct: DirectReference,
    path: Path,
    include: Collection[str],
    matrix: Matrix,
) -> FetchedSource:
    """Copy the local folder or archive at ``path`` to the cache."""
    if direct.kind == "folder":
        folder = path / (direct.subdirectory or "")
        return _copy_folder(requirement, direct, folder, include, matrix)
    if not path.is_file():
        raise BadInputError(f"The archive {path} does not exist.")
    return _copy_archive(requirement, direct, path, matrix)


def update_source_notes(notes: tuple[str, ...], fetched: FetchedSource) -> tuple[str, ...]:
    """Return a cached lock's ``notes``, updated after a local source package was copied again.

    The old note on files that were left out of that package is replaced by the notes in
    ``fetched``. All other notes are kept.
    """
    start = _PRIVATE_FILES_NOTE_START.format(name=fetched.name)
    still_true = [note for note in notes if note in fetched.notes or not note.startswith(start)]
    return tuple(dict.fromkeys([*still_true, *fetched.notes]))


def display_location(direct: DirectReference) -> str:
    """Return a source package's path or URL for a message, without secrets."""
    path = urls.local_path(direct.location)
    return str(path) if path else strip_url_secrets(direct.location)


def _copy_folder(
    requirement: Requirement,
    direct: DirectReference,
    folder: Path,
    include: Collection[str],
    matrix: Matrix,
) -> FetchedSource:
    if not folder.exists():
        raise BadInputError(f"The folder {folder} does not exist.")
    if not any((folder / name).is_file() for name in BUILD_FILES):
        raise BadInputError(
            f"{folder} has neither a setup.py nor a pyproject.toml, so it is not a package.",
            "A requirements file goes after -r. A git submodule may not have been checked out.",
        )
    files = collect_folder_files(folder, include)
    with _reporting_unbuildable(direct):
        description = describe_source(read_member_files(files.members), matrix)
    name = _choose_name(requirement, description, direct)
    mounted_path = None
    if direct.editable and folder.resolve().is_relative_to(Path.cwd()):
        mounted_path = folder.resolve().relative_to(Path.cwd()).as_posix()
    package = _pack_into_cache(files, name, description, "local")
    package = package._replace(editable=direct.editable, mounted_path=mounted_path)
    return FetchedSource(name, package, _write_notes(name, files, package))


def _fetch_git_commit(
    requirement: Requirement, direct: DirectReference, sources: Sources, matrix: Matrix
) -> FetchedSource:
    is_local = urls.local_path(direct.location) is not None
    with git.fetch_commit(direct.location, direct.revision, sources) as commit:
        files = (
            remove_private_files(commit.members) if is_local else PackageFiles(commit.members, [])
        )
        with _reporting_unbuildable(direct):
            source_files = read_member_files(files.members, direct.subdirectory)
            description = describe_source(source_files, matrix)
        if description.version is None and "." in (direct.revision or ""):
            # Most packages that take their version from git are required by a version tag.
            description = description._replace(version=normalise_version(direct.revision))
        name = _choose_name(requirement, description, direct)
        package = _pack_into_cache(files, name, description, "local" if is_local else "git")
    package = package._replace(
        url=None if is_local else f"git+{git.git_url_without_login(direct.location)}@{commit.id}",
        date=commit.day,
        subdirectory=direct.subdirectory,
        editable=direct.editable,
    )
    return FetchedSource(name, package, _write_notes(name, files, package))


def _copy_archive(
    requirement: Requirement, direct: DirectReference, path: Path, matrix: Matrix
) -> FetchedSource:
    location = display_location(direct)
    source_archive.check_source_size(path.stat().st_size, location, "Give a smaller archive.")
    url_options = parse_qs(urlsplit(requirement.url or "").fragment)
    if "sha256" in url_options:
        expected, actual = url_options["sha256"][0], sha256_of(path)
        if expected.lower() != actual:
            raise BadInputError(f"{location} has sha256 {actual}, and not {expected}.")
    with _reporting_unbuildable(direct):
        description = describe_source(read_archive_files(path, direct.subdirectory), matrix)
    name = _choose_name(requirement, description, direct)

    is_local = urls.local_path(direct.location) is not None
    with scratch_folder() as scratch:
        copy = shutil.copyfile(path, scratch / "archive")
        origin: SourceOrigin = "local" if is_local else "url"
        package = _move_into_cache(copy, _archive_suffix(copy), name, description, origin)
    # A query string is usually a token, so such a URL must not go into the lock.
    is_public = not is_local and "?" not in direct.location
    url = urls.without_credentials(direct.location) if is_public else None
    return FetchedSource(name, package._replace(url=url, subdirectory=direct.subdirectory))


def _archive_suffix(path: Path) -> str:
    if zipfile.is_zipfile(path):
        return "zip"
    with path.open("rb") as file:
        return "tar.gz" if file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC else "tar"


def _pack_into_cache(
    files: PackageFiles, name: str, description: SourceDescription, origin: SourceOrigin
) -> SourcePackage:
    with scratch_folder() as scratch:
        archive = scratch / "archive"
        source_archive.write_source_archive(files.members, archive)
        return _move_into_cache(archive, "tar", name, description, origin)


def _move_into_cache(
    archive: Path, suffix: str, name: str, description: SourceDescription, origin: SourceOrigin
) -> SourcePackage:
    file_name = f"{name.replace('-', '_')}-{description.version or UNKNOWN_VERSION}.{suffix}"
    path = source_archive.move_to_cache(archive, file_name)
    # The cache names each file's folder after the file's hash.
    return SourcePackage(description, origin, path.name, path.parent.name, path.stat().st_size)


@contextmanager
def _reporting_unbuildable(direct: DirectReference) -> Iterator[None]:
    """Add the package's location to an error that occurs while its files are read."""
    try:
        yield
    except BadInputError as error:
        hint = None
        if isinstance(error, NoBuildScriptError):
            hint = "If the package is in a subfolder, add #subdirectory=FOLDER"
        message = f"{display_location(direct)} cannot be built: {error.message}."
        raise BadInputError(message, hint) from error


def _choose_name(
    requirement: Requirement, description: SourceDescription, direct: DirectReference
) -> str:
    """Return the name that the package declares, or else the name in the user's requirement.

    If there is neither, derive a name from the package's path or URL.
    """
    if description.name:
        return description.name
    if not requirement.name.startswith(UNNAMED_PREFIX):
        return requirement.name
    base_name = PurePosixPath(direct.subdirectory or urls.file_name(direct.location)).name
    without_version_or_suffix = re.sub(r"(-[0-9].*|\.(git|zip|tar.*))$", "", base_name)
    words = re.findall(r"[A-Za-z0-9]+", without_version_or_suffix)
    return canonicalize_name("-".join(words) or requirement.name)


def _write_notes(name: str, files: PackageFiles, package: SourcePackage) -> tuple[str, ...]:
    notes = []
    if files.private_paths:
        start = _PRIVATE_FILES_NOTE_START.format(name=name)
        notes.append(f"{start}{len(files.private_paths)} of its files, which may hold credentials.")
    if package.editable and package.mounted_path is None:
        notes.append(
            f"{name} is not in the folder that `run` mounts, so the image has a fixed copy of it."
        )
    return tuple(notes)
