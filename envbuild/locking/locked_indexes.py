"""Decide how to use the indexes that another tool's lock records for its packages."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from urllib.parse import urlsplit

from envbuild.compatibility.locked_builds import find_locked_builds
from envbuild.indexes import urls
from envbuild.indexes.python_index import find_default_index_url
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import Matrix
from envbuild.model.request import Request
from envbuild.projects.pyproject.named_indexes import ProjectIndex, is_vendor_page


def with_locked_indexes(
    indexes: Sequence[ProjectIndex], sources: Sources, request: Request, matrix: Matrix
) -> list[ProjectIndex]:
    """Return a project's indexes, with each ``locked`` entry made an ordinary one or dropped.

    An index that neither the project nor this machine defines serves only the packages that were
    locked from it. If no package is from a known index, the lock's commonest index is probably a
    mirror of the public one, and is searched first.
    """
    result = [index for index in indexes if index.priority != "locked"]
    locked = [index for index in indexes if index.priority == "locked"]
    if not locked:
        return result
    versions = find_locked_builds(request.pins).versions
    general = [index.url for index in result if index.priority != "explicit"]
    known = {_normalize_url(url) for url in (*general, *sources.python_urls)}
    already_pinned = {index.package for index in result}

    unknown = []
    for index in locked:
        is_known = _normalize_url(index.url) in known or is_public_index(index.url)
        if is_known or index.package in already_pinned or urls.is_missing_path(index.url):
            continue
        has_local_version = any(version.local for version in versions.get(index.package or "", ()))
        # Otherwise a vendor's file is a copy of the public index's.
        if has_local_version or not is_vendor_page(index.url, matrix):
            unknown.append(index)

    from_known = len(versions) - len({index.package for index in unknown})
    [(main_url, count)] = Counter(index.url for index in unknown).most_common(1) or [("", 0)]
    has_known_index = any(is_public_index(i.url) or _normalize_url(i.url) in known for i in locked)
    is_mirror = count > from_known and not has_known_index and not _is_flat(main_url)
    if is_mirror and not is_vendor_page(main_url, matrix):
        unknown = [index for index in unknown if index.url != main_url]
        # The hashes prove that the user's own mirror has the same files.
        is_remote = not (urls.is_loopback(main_url) or urls.local_path(main_url))
        if not (sources.is_index_chosen or (sources.mirrors_only and is_remote)):
            result.append(ProjectIndex(main_url, "first"))
    return result + [i._replace(priority="explicit", is_flat=_is_flat(i.url)) for i in unknown]


def is_public_index(url: str) -> bool:
    """Return whether a URL is on the public Python index itself. A mirror's URL is not."""
    # Older files have the index's former host name, which had "python" in the middle.
    host = (urlsplit(url).hostname or "").replace(".python.", ".")
    return host == _find_public_host()


@cache
def _find_public_host() -> str | None:
    return urlsplit(find_default_index_url()).hostname


def _normalize_url(url: str) -> str:
    return urls.without_credentials(urls.parse_location(url)).rstrip("/")


def _is_flat(url: str) -> bool:
    """Return whether a location is a page or folder of files, as for ``--find-links``."""
    folder = urls.local_path(url)
    if folder and folder.is_dir():
        return any(file.name.endswith((".whl", ".tar.gz", ".zip")) for file in folder.iterdir())
    return url.endswith((".html", ".htm"))
