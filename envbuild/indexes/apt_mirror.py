"""Find the Debian mirror that this machine uses."""

import os
import shlex
from typing import NamedTuple

from envbuild.indexes import urls
from envbuild.util.paths import cache_dir
from envbuild.util.process import run_captured


class DebianMirror(NamedTuple):
    """The mirror and proxy URLs for apt. Where a URL is None, apt's default setup is used."""

    main: str | None = None
    security: str | None = None
    proxy: str | None = None


class _AptRepository(NamedTuple):
    url: str
    suite: str
    origin: str


def find_debian_mirror() -> DebianMirror:
    """Return the mirror in ``ENVBUILD_APT_MIRROR``, or else the mirror that apt is set to use."""
    proxy = _read_apt_proxy()
    chosen = os.environ.get("ENVBUILD_APT_MIRROR")
    if chosen:
        return DebianMirror(main=urls.parse_location(chosen), proxy=proxy)

    repositories = [each for each in _list_repositories() if each.origin == "Debian"]
    if not repositories:
        # apt knows a repository's origin only after `apt-get update`. Until then, judge by the URL.
        repositories = list(filter(_looks_like_debian, _list_repositories("--no-release-info")))
    main_urls = [each.url for each in repositories if "-" not in each.suite]
    security_urls = [each.url for each in repositories if each.suite.endswith("-security")]
    if not main_urls:
        return DebianMirror(proxy=proxy)
    return DebianMirror(main_urls[0], security_urls[0] if security_urls else None, proxy)


def _read_apt_proxy() -> str | None:
    # The output is a shell assignment: P='http://proxy:3128'.
    words = shlex.split(run_captured(["apt-config", "shell", "P", "Acquire::http::Proxy"]).stdout)
    if words and "://" in words[0]:
        return words[0].removeprefix("P=")
    return None


def _looks_like_debian(repository: _AptRepository) -> bool:
    is_flat = repository.suite.endswith("/")
    return repository.url.rstrip("/").endswith(("/debian", "/debian-security")) and not is_flat


def _list_repositories(*flags: str) -> list[_AptRepository]:
    """Return the HTTP repositories that apt is configured with. Without apt, there are none."""
    columns = "$(REPO_URI)\t$(RELEASE)\t$(ORIGIN)"
    # Debian's container images turn apt's cache off, and reading the lists takes a second.
    cache = f"-oDir::Cache::pkgcache={cache_dir('apt') / 'packages.bin'}"
    command = ["apt-get", "indextargets", cache, *flags, "--format", columns, "Component: main"]
    repositories = []
    for line in run_captured(command).stdout.splitlines():
        values = line.split("\t")
        if len(values) == 3 and values[0].startswith(("http://", "https://")):
            repositories.append(_AptRepository(*values))
    return repositories


def find_debian_mirror() -> DebianMirror:
    """Return the configured mirror."""
    from envbuild.indexes.debian import mirrors
    from envbuild.indexes.settings import Sources

    return mirrors.find_debian_mirror(Sources.discover(), configured_only=True)
