"""Read the repositories and the proxy that this machine's apt is configured with."""

import shlex
from typing import NamedTuple

from envbuild.util.paths import cache_dir
from envbuild.util.process import run_captured


class DebianMirror(NamedTuple):
    """The URLs of Debian's archives, and of apt's proxy. Each is None if it is not known."""

    main: str | None = None
    security: str | None = None
    proxy: str | None = None
    snapshot: str | None = None
    """An archive that keeps old files, under ``debian/DATE`` and ``debian-security/DATE``."""


class AptRepository(NamedTuple):
    """One of apt's sources."""

    url: str
    suite: str
    origin: str
    """Who publishes it, such as ``Debian``. apt knows this only after ``apt-get update``."""


def read_apt_proxy() -> str | None:
    """Return the HTTP proxy in apt's configuration, if any."""
    # The output is a shell assignment: P='http://proxy:3128'.
    words = shlex.split(run_captured(["apt-config", "shell", "P", "Acquire::http::Proxy"]).stdout)
    if words and "://" in words[0]:
        return words[0].removeprefix("P=")
    return None


def list_apt_repositories(*, updated_only: bool) -> list[AptRepository]:
    """Return the HTTP repositories that apt is configured with. Without apt, there are none.

    With ``updated_only``, return those whose lists apt has downloaded, with their origins.
    """
    columns = "$(REPO_URI)\t$(RELEASE)\t$(ORIGIN)"
    # Debian's container images turn apt's cache off, and reading the lists takes a second.
    cache = f"-oDir::Cache::pkgcache={cache_dir('apt') / 'packages.bin'}"
    flags = ["-oDir::Cache::srcpkgcache=", *([] if updated_only else ["--no-release-info"])]
    command = ["apt-get", "indextargets", cache, *flags, "--format", columns, "Component: main"]
    repositories = []
    for line in run_captured(command).stdout.splitlines():
        values = line.split("\t")
        if len(values) == 3 and values[0].startswith(("http://", "https://")):
            repositories.append(AptRepository(values[0].rstrip("/"), values[1], values[2]))
    return list(dict.fromkeys(repositories))
