"""Use the indexes that a project names, and pin a package to the index that it must come from."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.indexes import urls
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.python_index import IndexFile, PackageIndexes, find_default_index_url
from envbuild.indexes.settings import Sources
from envbuild.indexes.uv_config import with_index_login
from envbuild.locking.locked_indexes import is_public_index, with_locked_indexes
from envbuild.matrix.tables import Matrix
from envbuild.model.request import Request
from envbuild.projects.markers import applicable_pythons
from envbuild.projects.pyproject.named_indexes import ProjectIndex, is_vendor_page
from envbuild.util.errors import BadInputError


def with_project_indexes(
    sources: Sources,
    project_indexes: Iterable[ProjectIndex],
    request: Request,
    matrix: Matrix,
) -> Sources:
    """Return the index settings with a project's indexes added."""
    unpinned = _packages_unpinned_by_overrides(request, matrix)
    priority_urls = []
    supplemental_urls = []
    for index in with_locked_indexes(list(project_indexes), sources, request, matrix):
        if index.package in unpinned:
            continue
        url = urls.parse_location(with_index_login(index.url, index.name))
        is_vendor_index = is_vendor_page(url, matrix)
        if is_vendor_index and sources.mirrors_only:
            if index.package:
                raise BadInputError(
                    f"{index.package} must come from {urls.without_credentials(index.url)}, "
                    "which --mirrors-only leaves out.",
                    f"If your own index has the same package, add --override {index.package}",
                )
        elif index.package:
            # Only this package's page is added, so that no other package can use this index.
            page = url if index.is_flat else _package_page_url(url, index.package)
            sources = _add_find_links(sources, page)
            package_pages = dict.fromkeys([*sources.package_pages, (index.package, page)])
            sources = replace(sources, package_pages=tuple(package_pages))
        elif index.is_flat:
            sources = _add_find_links(sources, url)
        elif index.priority == "default" and not is_vendor_index:
            # Every Pipfile names the public index, which must not displace this machine's mirror.
            if not (sources.is_index_chosen or is_public_index(url)):
                sources = replace(sources, index_url=url, is_index_chosen=True)
        elif index.priority == "first" and not is_vendor_index:
            priority_urls.append(url)
        elif url != sources.index_url:
            supplemental_urls.append(url)
    return _add_extra_indexes(sources, priority_urls, supplemental_urls)


def apply_index_pins(
    request: Request, indexes: PackageIndexes, remote_pins: Iterable[ProjectIndex], matrix: Matrix
) -> Request:
    """Return the request, limited so that packages tied to one index can only come from that index.

    A ``pyproject.toml`` can tie a package to an index, as with ``tool.uv.sources``. Constraints and
    hashes are added to rule out that package's files on all other indexes.

    The ties from local projects are already in ``indexes.sources``. ``remote_pins`` adds those from
    downloaded source packages.
    """
    sources = indexes.sources
    unpinned = _packages_unpinned_by_overrides(request, matrix)
    pages_by_package: dict[str, list[str]] = {}
    for package, page in sources.package_pages:
        pages_by_package.setdefault(package, []).append(page)
    for pin in remote_pins:
        if pin.package and pin.package not in unpinned and pin.package not in pages_by_package:
            pages_by_package[pin.package] = [_find_configured_page(pin, pin.package, sources)]

    constraints = list(request.constraints)
    hashes = set(request.hashes)
    packages_with_hashes = {name for name, _ in request.hashes}
    for package, pages in pages_by_package.items():
        own_files = PackageIndexes(
            replace(sources, no_index=True, find_links=tuple(pages))
        ).list_files(package)
        if not own_files:
            shown_pages = ", ".join(urls.without_credentials(page) for page in pages)
            raise BadInputError(
                f"{package} must come from {shown_pages}, which lists no file of it.",
                "Check the index's URL, and its login in ~/.netrc.",
            )
        own_urls = {file.url for file in own_files}
        other_files = [file for file in indexes.list_files(package) if file.url not in own_urls]
        constraints += _exclude_other_versions(package, own_files, other_files)
        if package not in packages_with_hashes:
            digests = _distinguishing_hashes(own_files, other_files, indexes)
            hashes.update((package, digest) for digest in digests)
    return structs.replace(request, constraints=tuple(constraints), hashes=tuple(sorted(hashes)))


def _packages_unpinned_by_overrides(request: Request, matrix: Matrix) -> Collection[str]:
    """Return the packages that may come from any index, because the user overrides them.

    An override allows this if it has no version range (``name``, but not ``name<2``), or if its
    marker matches no Python version.
    """
    return {
        override.name
        for override in map(Requirement, request.overrides)
        if not override.specifier or not applicable_pythons(override, matrix=matrix)
    }


def _add_find_links(sources: Sources, url: str) -> Sources:
    if url in sources.find_links:
        return sources
    return replace(sources, find_links=(*sources.find_links, url))


def _add_extra_indexes(
    sources: Sources, priority_urls: list[str], supplemental_urls: list[str]
) -> Sources:
    if not priority_urls and not sources.first_index:
        extra_urls = dict.fromkeys([*sources.extra_index_urls, *supplemental_urls])
        return replace(sources, extra_index_urls=tuple(extra_urls))
    # The first index that has a package wins, and index_url is searched last. The machine's own
    # extra indexes may mirror the default one, so they come after the project's.
    search_order = [*priority_urls, *sources.extra_index_urls]
    last_url = sources.index_url
    supplemental_urls = [url for url in supplemental_urls if url not in search_order]
    if supplemental_urls:
        search_order += [sources.index_url or find_default_index_url(), *supplemental_urls]
        last_url = search_order.pop()
    extra_urls = dict.fromkeys(search_order)
    return replace(
        sources, index_url=last_url, extra_index_urls=tuple(extra_urls), first_index=True
    )


def _exclude_other_versions(
    package: str, own_files: list[IndexFile], other_files: list[IndexFile]
) -> list[str]:
    """Return a ``package!=version`` constraint for each version that only other indexes have.

    ``own_files`` are on the index that the package must come from, and ``other_files`` are on the
    other indexes.
    """
    own_versions = {file.version for file in own_files}
    # "!=1.0" would exclude the index's own 1.0+local too.
    own_public_versions = {own_version.public for own_version in own_versions}
    other_versions = {file.version for file in other_files} - own_versions
    return [
        f"{package}!={other_version}"
        for other_version in sorted(other_versions)
        if str(other_version) not in own_public_versions
    ]


def _distinguishing_hashes(
    own_files: list[IndexFile], other_files: list[IndexFile], indexes: PackageIndexes
) -> list[str]:
    """Return the hashes of ``own_files`` if a version constraint cannot rule out ``other_files``.

    ``own_files`` are on the index that a package must come from, and ``other_files`` are on the
    other indexes. If no version is in both lists, no hashes are needed and the result is empty.
    """
    own_versions = {file.version.public for file in own_files}
    if own_versions.isdisjoint(file.version.public for file in other_files):
        return []
    return [
        file.sha256 or sha256_of(indexes.http.download(file.url, file.name, None))
        for file in own_files
    ]


def _package_page_url(index_url: str, package: str) -> str:
    page = f"{index_url.rstrip('/')}/{package}/"
    folder = urls.local_path(page)
    if folder and (folder / "index.html").is_file():
        return f"{page}index.html"
    return page


def _find_configured_page(pin: ProjectIndex, package: str, sources: Sources) -> str:
    """Return the URL of a package's page on the index that ``pin`` names.

    Raise ``BadInputError`` unless the user has configured that index, because a downloaded project
    is not trusted to add indexes.
    """
    index_url = urls.without_credentials(urls.parse_location(pin.url)).rstrip("/")
    page = index_url if pin.is_flat else _package_page_url(index_url, package)
    for url in sources.python_urls:
        configured_url = urls.without_credentials(url).rstrip("/")
        if configured_url == page.rstrip("/"):
            return url
        if configured_url == index_url:
            return _package_page_url(url, package)
    raise BadInputError(
        f"{package} must come from {index_url}, which is not one of your indexes.",
        f"If you trust that index, add --find-links {page}",
    )
