"""Using the indexes that a project names, and holding a package to its own index."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import TypeVar

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.indexes import urls
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.python_index import File, Index, default_index
from envbuild.indexes.settings import Sources
from envbuild.indexes.uv_config import with_index_login
from envbuild.model.request import Request
from envbuild.projects.markers import applicable_pythons
from envbuild.projects.pyproject.named_indexes import ProjectIndex, is_vendor_page
from envbuild.util.errors import BadInputError

T = TypeVar("T")


def with_project_indexes(
    sources: Sources, indexes: Iterable[ProjectIndex], request: Request
) -> Sources:
    """Return the sources with a project's indexes added."""
    released = released_packages(request)
    searched_first, supplemental = [], []
    for index in indexes:
        if index.package in released:
            continue
        url = urls.location(with_index_login(index.url, index.name))
        is_vendors = is_vendor_page(url)
        if is_vendors and sources.mirrors_only:
            if index.package:
                raise _index_not_allowed(index)
        elif index.package:
            # Only this package's page is added, so that no other package can come from there.
            page = url if index.is_flat else _package_page(url, index.package)
            sources = replace(
                sources,
                find_links=_added(sources.find_links, page),
                package_pages=_added(sources.package_pages, (index.package, page)),
            )
        elif index.is_flat:
            sources = replace(sources, find_links=_added(sources.find_links, url))
        elif index.priority == "default" and not is_vendors:
            if not sources.is_index_chosen:
                sources = replace(sources, index_url=url, is_index_chosen=True)
        elif index.priority == "first" and not is_vendors:
            searched_first.append(url)
        elif url != sources.index_url:
            supplemental.append(url)
    if not searched_first and not sources.first_index:
        extra_index_urls = tuple(dict.fromkeys([*sources.extra_index_urls, *supplemental]))
        return replace(sources, extra_index_urls=extra_index_urls)
    # The first index that has a package wins. The machine's own extra indexes may mirror the
    # default one, so they come after the project's, and a supplemental index comes last of all.
    order, last = [*searched_first, *sources.extra_index_urls], sources.index_url
    if supplemental := [url for url in supplemental if url not in order]:
        order += [last or default_index(), *supplemental[:-1]]
        last = supplemental[-1]
    extra_index_urls = tuple(dict.fromkeys(order))
    return replace(sources, index_url=last, extra_index_urls=extra_index_urls, first_index=True)


def with_index_pins(request: Request, index: Index, needed: Iterable[ProjectIndex]) -> Request:
    """Return the request with each pinned package limited to the files of its own index.

    ``needed`` has the pins that were found only when a source was read.
    """
    sources, released = index.sources, released_packages(request)
    pages = list(sources.package_pages)
    for pin in needed:
        package = pin.package
        if package and package not in released and package not in dict(pages):
            pages.append((package, _page_among_sources(pin, sources)))
    constraints, hashes = list(request.constraints), set(request.hashes)
    for package in dict(pages):
        own_pages = tuple(page for name, page in pages if name == package)
        own = Index(replace(sources, no_index=True, find_links=own_pages)).files(package)
        if not own:
            shown = ", ".join(map(urls.without_credentials, own_pages))
            raise BadInputError(
                f"{package} must come from {shown}, which lists no file of it.",
                "Check the index's URL, and its login in ~/.netrc.",
            )
        own_urls = {file.url for file in own}
        foreign = [file for file in index.files(package) if file.url not in own_urls]
        constraints += _exclusions(package, own, foreign)
        if not any(name == package for name, _ in request.hashes):
            hashes |= {(package, digest) for digest in _digests(own, foreign, index)}
    return structs.replace(request, constraints=tuple(constraints), hashes=tuple(sorted(hashes)))


def released_packages(request: Request) -> Collection[str]:
    """Return the packages that an override frees from their index. A version alone does not."""
    overrides = map(Requirement, request.overrides)
    return {item.name for item in overrides if not item.specifier or not applicable_pythons(item)}


def _exclusions(package: str, own: list[File], foreign: list[File]) -> list[str]:
    """Return a constraint against each version that only other indexes have."""
    offered = {file.version for file in own} | {file.version.public for file in own}
    versions = {file.version for file in foreign}
    unwanted = [each for each in sorted(versions) if not offered & {each, str(each)}]
    return [f"{package}!={version}" for version in unwanted]


def _digests(own: list[File], foreign: list[File], index: Index) -> list[str]:
    """Return the digests that tell the index's files from another's of the same version."""
    contested = {file.version.public for file in own} & {file.version.public for file in foreign}
    if not contested:
        return []
    return [file.sha256 or sha256_of(index.web.download(file.url, file.name, None)) for file in own]


def _package_page(url: str, package: str) -> str:
    page = f"{url.rstrip('/')}/{package}/"
    folder = urls.local_path(page)
    return f"{page}index.html" if folder and (folder / "index.html").is_file() else page


def _page_among_sources(pin: ProjectIndex, sources: Sources) -> str:
    """Return the package's page. A remote project may not add an index: only the user can."""
    assert pin.package
    root = urls.without_credentials(urls.location(pin.url)).rstrip("/")
    page = root if pin.is_flat else _package_page(root, pin.package)
    for url in sources.python_urls:
        given = urls.without_credentials(url).rstrip("/")
        if given == page.rstrip("/"):
            return url
        if given == root:
            return _package_page(url, pin.package)
    raise BadInputError(
        f"{pin.package} must come from {root}, which is not among the package sources.",
        f"If you trust that index, add --find-links {page}",
    )


def _index_not_allowed(index: ProjectIndex) -> BadInputError:
    return BadInputError(
        f"{index.package} must come from {urls.without_credentials(index.url)}, "
        "which --mirrors-only leaves out.",
        f"If your own index has the same package, add --override {index.package}",
    )


def _added(items: tuple[T, ...], item: T) -> tuple[T, ...]:
    return items if item in items else (*items, item)
