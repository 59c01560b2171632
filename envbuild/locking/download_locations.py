"""Extend the index settings with the URLs and local files that a request or a lock refers to.

The index settings are a ``Sources`` object, which lists every place to download packages from.
"""

from dataclasses import replace

from packaging.requirements import Requirement

from envbuild.compatibility.overrides import apply_overrides
from envbuild.indexes import urls
from envbuild.indexes.http import find_cached_download
from envbuild.indexes.settings import Sources
from envbuild.locking.index_pins import with_project_indexes
from envbuild.locking.sdists.source_dependencies import follow_local_projects
from envbuild.matrix.tables import Matrix
from envbuild.model.direct_requirement import parse_direct_reference
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.util.errors import BadInputError


def with_request_locations(sources: Sources, request: Request, matrix: Matrix) -> Sources:
    """Return ``sources`` plus the wheel URLs, source package URLs and indexes that a request names.

    If the request has local projects, such as ``-e .``, the locations that they name are added too.
    """
    request, project_indexes = follow_local_projects(request, matrix)
    sources = with_project_indexes(sources, project_indexes, request, matrix)
    sources = sources.with_channels(request.all_channels, matrix)
    wheel_urls = []
    source_urls = []
    for requirement in map(Requirement, apply_overrides(request, matrix).requirements):
        if not requirement.url:
            continue
        direct = parse_direct_reference(requirement)
        if direct is None:
            wheel_urls.append(urls.parse_location(requirement.url))
        elif urls.local_path(direct.location):
            continue
        elif direct.kind == "git":
            source_urls.append(f"git+{direct.location}")
        else:
            source_urls.append(urls.parse_location(direct.location))
    for url in wheel_urls:
        if urls.is_missing_path(url):
            raise BadInputError(f"The wheel {urls.local_path(url)} does not exist.")
    return replace(sources, wheel_urls=(*sources.wheel_urls, *wheel_urls, *source_urls))


def with_cached_copies(sources: Sources, lock: Lock) -> Sources:
    """Return ``sources`` plus the cached archives of a lock's local source packages.

    No index or server has these archives, so they can only be taken from the download cache.
    """
    paths = [
        find_cached_download(entry.file, entry.sha256)
        for entry in lock.sdists
        if entry.is_local_copy
    ]
    copy_urls = [path.as_uri() for path in paths if path]
    return replace(sources, wheel_urls=(*sources.wheel_urls, *copy_urls))
