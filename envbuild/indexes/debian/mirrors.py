"""Find the Debian mirror to lock and download packages from."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from envbuild.indexes import urls
from envbuild.indexes.apt_mirror import DebianMirror, list_apt_repositories, read_apt_proxy
from envbuild.indexes.debian.default_mirror import find_default_mirror
from envbuild.indexes.debian.release import (
    SECURITY_SUITE,
    SUITE,
    fetch_release,
)
from envbuild.indexes.http import HttpClient
from envbuild.indexes.settings import Sources
from envbuild.util.errors import UnavailableError


class NoMirrorError(UnavailableError):
    """Debian's packages are needed, and there is nowhere to get them from."""

    def __init__(self) -> None:
        super().__init__(
            "No Debian mirror is known: apt names none, and the base image's could not be read.",
            "Set ENVBUILD_APT_MIRROR to the URL of a Debian mirror, which usually ends in /debian.",
        )


def find_debian_mirror(sources: Sources, *, configured_only: bool = False) -> DebianMirror:
    """Return the mirror in ``ENVBUILD_APT_MIRROR``, or else apt's, or else Debian's own.

    ``configured_only`` leaves out the last, for a build, whose base image has its own default.
    """
    mirror = DebianMirror(
        main=_read_url_variable("ENVBUILD_APT_MIRROR"),
        security=_read_url_variable("ENVBUILD_APT_SECURITY_MIRROR"),
        proxy=read_apt_proxy(),
        snapshot=_read_url_variable("ENVBUILD_APT_SNAPSHOT"),
    )
    if not mirror.main:
        main, security = _find_in_apt_sources(mirror, sources)
        if not main and not configured_only:
            main, security, _, _ = find_default_mirror(sources)
        mirror = mirror._replace(main=main, security=mirror.security or security)
    if mirror.main and mirror.main.endswith("/debian") and not mirror.security:
        # Most mirrors keep the security archive next to the main one.
        sibling = _find_signed([f"{mirror.main}-security"], SECURITY_SUITE, mirror, sources)
        mirror = mirror._replace(security=sibling)
    return mirror


def make_mirror_client(mirror: DebianMirror, sources: Sources) -> HttpClient:
    """Return an HTTP client that uses apt's proxy, if apt has one."""
    if mirror.proxy:
        sources = replace(sources, proxies=sources.proxies | {"http_proxy": mirror.proxy})
    return HttpClient(sources)


def _read_url_variable(name: str) -> str | None:
    value = os.environ.get(name)
    return urls.parse_location(value).rstrip("/") if value else None


def _find_in_apt_sources(mirror: DebianMirror, sources: Sources) -> tuple[str | None, str | None]:
    """Return the URLs of Debian's main and security archives among apt's sources."""
    updated = list_apt_repositories(updated_only=True)
    debians = [each for each in updated if each.origin == "Debian"]
    main = next((each.url for each in debians if "-" not in each.suite), None)
    if main:
        return main, next((each.url for each in debians if each.suite.endswith("-security")), None)

    # Before `apt-get update`, apt does not know who publishes a source. A URL does not tell, since
    # many vendors' URLs end in /debian too. Only Debian's signature does.
    others = {each.url for each in updated if each.origin != "Debian"}
    unknown = [
        each
        for each in list_apt_repositories(updated_only=False)
        if each.url not in others and "debian" in each.url.lower()
    ]
    main_urls = [each.url for each in unknown if "-" not in each.suite]
    security_urls = [each.url for each in unknown if each.suite.endswith("-security")]
    main = _find_signed(main_urls, SUITE, mirror, sources)
    if not main:
        return None, None
    return main, _find_signed(security_urls, SECURITY_SUITE, mirror, sources)


def _find_signed(
    candidates: Iterable[str], suite: str, mirror: DebianMirror, sources: Sources
) -> str | None:
    """Return the first URL that has a suite with Debian's signature."""
    for url in dict.fromkeys(candidates):
        with suppress(UnavailableError):
            fetch_release(url, suite, make_mirror_client(mirror, sources))
            return url
    return None
