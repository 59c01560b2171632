"""Remembering locks, so that a repeated request gives the same image."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import msgspec
from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.overrides import overridden
from envbuild.indexes import urls
from envbuild.indexes.http import cached
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.settings import Sources
from envbuild.locking.index_pins import with_project_indexes
from envbuild.locking.matrix_check import matrix_objections
from envbuild.locking.sdists.direct_sources import NamedSource, replace_source_notes
from envbuild.locking.sdists.source_dependencies import follow_local_projects
from envbuild.model.direct_requirement import direct_of
from envbuild.model.lock import Lock, read_lock
from envbuild.model.request import Request, applies
from envbuild.model.target import Target
from envbuild.util import home
from envbuild.util.errors import BadInputError
from envbuild.util.progress import Progress

# Raise this when a fix to locking means that earlier locks may be wrong. Their files stay, and are
# no longer found for a request.
_LOCKING_REVISION = 2

LocalSources = Sequence[tuple[Requirement, NamedSource]]


def with_direct_wheels(sources: Sources, request: Request) -> Sources:
    """The sources, plus the wheels, remote sources and indexes that the request names."""
    request, indexes = follow_local_projects(request)
    sources = with_project_indexes(sources, indexes, request)
    items = [item for item in map(Requirement, overridden(request).requirements) if item.url]
    found = tuple(urls.location(item.url or "") for item in items if not direct_of(item))
    remote = (d for d in map(direct_of, items) if d and not urls.local_path(d.location))
    found += tuple(
        f"git+{d.location}" if d.kind == "git" else urls.location(d.location) for d in remote
    )
    if missing := next(filter(urls.is_missing, found), None):
        raise BadInputError(f"The wheel {urls.local_path(missing)} does not exist.")
    return replace(sources, wheel_urls=(*sources.wheel_urls, *found))


def with_local_sources(sources: Sources, lock: Lock) -> Sources:
    """The sources, plus the copies that were taken of local folders, which exist nowhere else."""
    local = (file for file in lock.sdists if file.is_local_copy)
    kept = filter(None, (cached(file.file, file.sha256) for file in local))
    return replace(sources, wheel_urls=(*sources.wheel_urls, *(path.as_uri() for path in kept)))


def lock_path(request: Request, target: Target, sources: Sources, local: LocalSources) -> Path:
    """Where this request's lock is kept. A new password makes it no new request.

    Nor does an edit to a local source, unless it changes the name, version or requirements.
    """
    paths = (urls.local_path(url) for url in sources.wheel_urls)
    # A local project's path dependencies and constraints are part of the request.
    request = follow_local_projects(request).request
    identity = (
        _LOCKING_REVISION,
        request.identity,
        [(machine.compute_capability, machine.driver) for machine in target.machines],
        [sources.python_urls, sources.no_index, sources.vendor_allowed, *sources.package_pages],
        sources.first_index,
        [sha256_of(path) for path in paths if path],
        [(got.source.description, got.source.mounted) for _, got in local],
    )
    text = urls.without_credentials(msgspec.json.format(msgspec.json.encode(identity)).decode())
    return home.data_dir("locks") / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.lock"


def remembered(
    path: Path,
    request: Request,
    target: Target,
    sources: Sources,
    local: LocalSources,
    progress: Progress,
) -> Lock | None:
    """Return the lock kept at ``path``, updated to today's copies of its local sources.

    Returns None if it is missing or damaged, or if it no longer holds.
    """
    try:
        stored = read_lock(path)
    except BadInputError:
        return None
    if objection := next(matrix_objections(stored, request, target), None):
        progress.note(f"Locking afresh, since the earlier lock no longer fits. {objection}")
        return None
    lock = _with_todays_code(stored, local)
    if _has_rebuilt_wheel(lock, path.stat().st_mtime_ns, sources) or _has_lost_source(lock):
        return None
    if lock != stored:
        home.write_atomic(path, lock.dumps())
    progress.note("Using this request's earlier lock; --upgrade makes a new one.")
    return lock


def _with_todays_code(lock: Lock, local: LocalSources) -> Lock:
    sdists = {file.name: file for file in lock.sdists}
    notes = lock.notes
    for item, got in local:
        file, source = sdists.get(got.name), got.source
        if file and file.is_local_copy and applies(item, lock.stack.python):
            sdists[got.name] = structs.replace(
                file, file=source.file, sha256=source.sha256, size=source.size
            )
            notes = replace_source_notes(notes, got)
    return structs.replace(lock, sdists=tuple(sdists.values()), notes=notes)


def _has_lost_source(lock: Lock) -> bool:
    """One with no URL is only in the cache, which may have been emptied."""
    own = (f for f in lock.sdists if f.recipe and f.recipe.origin != "index" and not f.url)
    return not all(cached(file.file, file.sha256) for file in own)


def _has_rebuilt_wheel(lock: Lock, since: int, sources: Sources) -> bool:
    """A wheel folder's file can change under the same name, as an index's cannot."""
    folders = filter(None, map(urls.local_path, sources.find_links))
    for folder, wheel in product(folders, lock.distributions):
        with suppress(OSError):
            path = folder / wheel.file
            if path.stat().st_ctime_ns >= since and sha256_of(path) != wheel.sha256:
                return True
    return False
