"""Getting the sources that a request names by git, URL or path, and reading what they say."""

import re
import shutil
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from msgspec import structs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.compatibility.requested_frameworks import check_source_requirements, owner
from envbuild.indexes import git, source_archive, urls
from envbuild.indexes.http import Web, cached
from envbuild.indexes.local_folders import sha256_of
from envbuild.locking.index_pins import with_index_pins
from envbuild.locking.sdists.build_requirements import (
    Description,
    describe,
    texts_in,
    texts_of,
    valid_version,
)
from envbuild.locking.sdists.local_packages import Gathered, folder_members, without_private
from envbuild.locking.sdists.source_dependencies import DependencyFollower, follow_local_projects
from envbuild.locking.sdists.stub_wheels import UNKNOWN_VERSION, Source
from envbuild.locking.solvers.solver import Solver
from envbuild.model.direct_requirement import UNNAMED, Direct, direct_of
from envbuild.model.lock import Origin
from envbuild.model.request import Request, without_secrets
from envbuild.projects.markers import applicable_pythons
from envbuild.projects.metadata.source_metadata import Texts
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.progress import Progress

MAX_SOURCES = 100
_WITHOUT_CREDENTIALS = "{name} is built without "


class Expanded(NamedTuple):
    request: Request
    """With a stub in the place of each source."""
    notes: tuple[str, ...]


class NamedSource(NamedTuple):
    """A source that has been read and copied to the cache."""

    name: str
    source: Source
    notes: tuple[str, ...] = ()


def expand(request: Request, solver: Solver, progress: Progress) -> Expanded:
    """The solver is told which source each stub stands for."""
    waiting = list(map(Requirement, request.requirements))
    notes: list[str] = []
    wanted, seen = [], set()
    overrides = [text for text in request.overrides if not direct_of(Requirement(text))]
    follower = DependencyFollower(request)
    while waiting:
        item = waiting.pop(0)
        direct = direct_of(item)
        key = (direct, str(item.marker), *sorted(item.extras))
        if not direct:
            wanted.append(str(item))
        elif applicable_pythons(item) and key not in seen:
            seen.add(key)
            if len(seen) > MAX_SOURCES:
                raise BadInputError(f"There are more sources than the limit, {MAX_SOURCES}.")
            progress.step(f"Reading {_shown(direct)}")
            try:
                got = _get(item, direct, solver.index.web, request.include)
            except UnavailableError as error:
                raise _with_way_round(error, item) from error
            check_source_requirements(got.source.description.requires, item.extras, request)
            stub = _as_stub(item, got, solver)
            wanted.append(str(stub))
            notes += got.notes
            # No other package's limits can be held against a version that only a build tells.
            if got.source.description.version is None:
                overrides.append(str(stub))
            follower.read_source(item, cached(got.source.file, got.source.sha256))
        waiting = waiting or follower.next_requirements()
    if seen:
        progress.step("Locking packages")
    result = structs.replace(
        request, requirements=tuple(dict.fromkeys(wanted)), overrides=tuple(overrides)
    )
    result = with_index_pins(
        follower.with_settings(result), solver.index, follower.settings.indexes
    )
    return Expanded(result, tuple(dict.fromkeys([*notes, *follower.notes])))


def _with_way_round(error: UnavailableError, item: Requirement) -> UnavailableError:
    if item.name.startswith(UNNAMED):
        return UnavailableError(error.message, error.hint)
    hint = f"A copy can stand in for it: --override '{item.name} @ ./FOLDER'"
    return UnavailableError(error.message, f"{error.hint or ''} {hint}".strip())


def read_local_sources(request: Request) -> list[tuple[Requirement, NamedSource]]:
    """Copy the local folders and archives that a request names or requires, as they are now."""
    found, seen = [], set()
    for item in map(Requirement, follow_local_projects(request).request.requirements):
        direct = direct_of(item)
        path = urls.local_path(direct.location) if direct else None
        if not (direct and path) or direct.kind == "git" or not applicable_pythons(item):
            continue
        key = (direct, *sorted(item.extras))
        if key in seen:
            continue
        seen.add(key)
        if len(seen) > MAX_SOURCES:
            raise BadInputError(f"There are more sources than the limit, {MAX_SOURCES}.")
        if direct.kind == "folder":
            got = _from_folder(item, direct, path, request.include)
        else:
            got = _from_archive(item, direct, _existing(path, direct))
        found.append((item, got))
    return found


def replace_source_notes(notes: tuple[str, ...], got: NamedSource) -> tuple[str, ...]:
    """Return a lock's notes, with those about a source's files brought up to date."""
    start = _WITHOUT_CREDENTIALS.format(name=got.name)
    kept = [note for note in notes if note in got.notes or not note.startswith(start)]
    return tuple(dict.fromkeys([*kept, *got.notes]))


def _as_stub(item: Requirement, got: NamedSource, solver: Solver) -> Requirement:
    if owner(got.name):
        raise BadInputError(
            f"{got.name} cannot be built from source, since the matrix must know its build.",
            "Name its version instead.",
        )
    stub = Requirement(str(item))
    stub.name, stub.url = got.name, solver.stand_in(got.name, got.source).url
    return stub


def _get(item: Requirement, direct: Direct, web: Web, include: Collection[str]) -> NamedSource:
    path = urls.local_path(direct.location)
    if direct.kind == "archive":
        archive = _existing(path, direct) if path else _downloaded(direct.location, web)
        return _from_archive(item, direct, archive)
    if path and direct.kind == "folder":
        return _from_folder(item, direct, path, include)
    return _from_git(item, direct, web)


def _from_folder(
    item: Requirement, direct: Direct, path: Path, include: Collection[str]
) -> NamedSource:
    files, mounted = _folder(path, direct, include), _mounted(path, direct)
    said = _described(texts_of(files.members, None), direct)
    name = _name(item, said, direct)
    source = _source(said, _archive_in_cache(files, name, said), None, "local")
    source = source._replace(editable=direct.editable, mounted=mounted)
    return NamedSource(name, source, tuple(_notes(name, files, direct, mounted)))


def _from_git(item: Requirement, direct: Direct, web: Web) -> NamedSource:
    is_local = urls.local_path(direct.location) is not None
    with git.fetch_commit(direct.location, direct.revision, web.sources) as commit:
        files = without_private(commit.members) if is_local else Gathered(commit.members, [])
        said = _described(texts_of(files.members, direct.subdirectory), direct)
        # Those that take their version from git mostly have it as the tag.
        tagged = valid_version(direct.revision) if "." in (direct.revision or "") else None
        said, name = said._replace(version=said.version or tagged), _name(item, said, direct)
        kept = _archive_in_cache(files, name, said)
    url = None if is_local else f"git+{git.public_url(direct.location)}@{commit.id}"
    source = _source(said, kept, url, "local" if is_local else "git")._replace(
        day=commit.day, subdirectory=direct.subdirectory, editable=direct.editable
    )
    return NamedSource(name, source, tuple(_notes(name, files, direct, None)))


def _archive_in_cache(files: Gathered, name: str, said: Description) -> Path:
    with home.scratch() as scratch:
        source_archive.write_archive(files.members, scratch / "archive")
        return source_archive.move_to_cache(scratch / "archive", _file(name, said, "tar"))


def _from_archive(item: Requirement, direct: Direct, path: Path) -> NamedSource:
    stated = parse_qs(urlsplit(item.url or "").fragment).get("sha256", [None])[0]
    local = urls.local_path(direct.location)
    source_archive.check_size(path.stat().st_size, _shown(direct), "Give a smaller archive.")
    if stated and stated.lower() != sha256_of(path):
        raise BadInputError(f"{_shown(direct)} has sha256 {sha256_of(path)}, and not {stated}.")
    try:
        said = describe(texts_in(path, direct.subdirectory))
    except BadInputError as error:
        raise _unbuildable(direct, error) from error
    name = _name(item, said, direct)
    with home.scratch() as scratch:
        copy = shutil.copyfile(path, scratch / "archive")
        kept = source_archive.move_to_cache(copy, _file(name, said, _archive_suffix(copy)))
    # A query is most often a token.
    url = None if local or "?" in direct.location else urls.without_credentials(direct.location)
    source = _source(said, kept, url, "local" if local else "url")
    return NamedSource(name, source._replace(subdirectory=direct.subdirectory))


def _archive_suffix(path: Path) -> str:
    if zipfile.is_zipfile(path):
        return "zip"
    with path.open("rb") as file:
        return "tar.gz" if file.read(2) == b"\x1f\x8b" else "tar"


def _downloaded(url: str, web: Web) -> Path:
    try:
        return web.download(urls.location(url), "source", None, source_archive.MAX_SIZE)
    except UnavailableError as error:
        message = re.sub(r"\?[^\s:]+", "", error.message)
        raise UnavailableError(message, "Check the URL, the network and the proxy.") from None


def _source(said: Description, kept: Path, url: str | None, origin: Origin) -> Source:
    return Source(said, origin, kept.name, kept.parent.name, kept.stat().st_size, url)


def _folder(path: Path, direct: Direct, include: Collection[str]) -> Gathered:
    folder = _existing(path / (direct.subdirectory or ""), direct)
    if not any((folder / name).is_file() for name in ("setup.py", "pyproject.toml")):
        raise BadInputError(
            f"{folder} has neither a setup.py nor a pyproject.toml, so it is not a package.",
            "A requirements file goes after -r. A git submodule may not have been checked out.",
        )
    return folder_members(folder, include)


def _mounted(path: Path, direct: Direct) -> str | None:
    """Where an editable folder lies within the one that ``envbuild run`` mounts."""
    folder = (path / (direct.subdirectory or "")).resolve()
    is_within = direct.editable and folder.is_relative_to(Path.cwd())
    return folder.relative_to(Path.cwd()).as_posix() if is_within else None


def _existing(path: Path, direct: Direct) -> Path:
    if not (path.is_file() if direct.kind == "archive" else path.exists()):
        raise BadInputError(f"The {direct.kind} {path} does not exist.")
    return path


def _described(texts: Texts, direct: Direct) -> Description:
    try:
        return describe(texts)
    except BadInputError as error:
        raise _unbuildable(direct, error) from error


def _unbuildable(direct: Direct, error: BadInputError) -> BadInputError:
    hint = (
        "If the package lies deeper, add #subdirectory=FOLDER"
        if "neither" in error.message
        else None
    )
    return BadInputError(f"{_shown(direct)} cannot be built: {error.message}.", hint)


def _name(item: Requirement, said: Description, direct: Direct) -> str:
    if said.name or not item.name.startswith(UNNAMED):
        return said.name or item.name
    last = PurePosixPath(direct.subdirectory or urls.file_name(direct.location)).name
    words = re.findall(r"[A-Za-z0-9]+", re.sub(r"(-[0-9].*|\.(git|zip|tar.*))$", "", last))
    return canonicalize_name("-".join(words) or item.name)


def _file(name: str, said: Description, kind: str) -> str:
    return f"{name.replace('-', '_')}-{said.version or UNKNOWN_VERSION}.{kind}"


def _notes(name: str, files: Gathered, direct: Direct, mounted: str | None) -> Iterable[str]:
    if count := len(files.private):
        start = _WITHOUT_CREDENTIALS.format(name=name)
        yield f"{start}{count} of its files, which may hold credentials."
    if direct.editable and mounted is None:
        yield f"{name} is not in the folder that `run` mounts, so the image has a fixed copy of it."


def _shown(direct: Direct) -> str:
    path = urls.local_path(direct.location)
    return str(path) if path else without_secrets(direct.location)
