"""Which Debian mirror this machine uses."""

import os
import shlex
from typing import NamedTuple

from envbuild.indexes import urls
from envbuild.util import home
from envbuild.util.process import capture


class DebianMirror(NamedTuple):
    """None leaves the choice to the image's own settings, or to mmdebstrap's default."""

    main: str | None = None
    security: str | None = None
    proxy: str | None = None


def find_debian_mirror() -> DebianMirror:
    """``ENVBUILD_APT_MIRROR``, or else what apt is set up for on a Debian machine."""
    words = shlex.split(capture(["apt-config", "shell", "P", "Acquire::http::Proxy"]).stdout)
    proxy = words[0].removeprefix("P=") if words and "://" in words[0] else None
    if chosen := os.environ.get("ENVBUILD_APT_MIRROR"):
        return DebianMirror(urls.parse_location(chosen), None, proxy)
    # Only a fetched list says who made it. Before `apt-get update`, go by the look of the URL.
    found = [(url, suite) for url, suite, origin in _targets() if origin == "Debian"] or [
        (url, suite)
        for url, suite, _ in _targets("--no-release-info")
        if url.rstrip("/").endswith(("/debian", "/debian-security")) and not suite.endswith("/")
    ]
    main = next((url for url, suite in found if "-" not in suite), None)
    security = next((url for url, suite in found if suite.endswith("-security")), None)
    return DebianMirror(main, main and security, proxy)


def _targets(*flags: str) -> list[list[str]]:
    layout = "$(REPO_URI)\t$(RELEASE)\t$(ORIGIN)"
    # Debian's container images turn apt's cache off, and reading the lists takes a second.
    cache = f"-oDir::Cache::pkgcache={home.cache_dir('apt') / 'packages.bin'}"
    command = ["apt-get", "indextargets", cache, *flags, "--format", layout, "Component: main"]
    listing = capture(command)
    rows = (line.split("\t") for line in listing.stdout.splitlines())
    return [row for row in rows if len(row) == 3 and row[0].startswith(("http://", "https://"))]


debian_mirror = find_debian_mirror  # ALIAS
