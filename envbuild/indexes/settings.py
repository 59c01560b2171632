"""Combine envbuild's flags with pip's, uv's and conda's settings to decide where to download."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from envbuild.indexes import urls
from envbuild.indexes.conda_channels import (
    ChannelSettings,
    channel_name,
    default_channel_url,
    find_public_channel,
    is_location,
)
from envbuild.indexes.conda_config import CondaSettings, read_conda_settings
from envbuild.indexes.page_cache import PageCache
from envbuild.indexes.pip_config import InstallerSettings, read_pip_settings
from envbuild.indexes.uv_config import read_uv_settings
from envbuild.matrix.tables import Matrix
from envbuild.model.conda_package import CONDA_FORGE
from envbuild.util.errors import BadInputError, UnavailableError

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def mirrors_only_from_environment() -> bool:
    """Return whether ``ENVBUILD_MIRRORS_ONLY`` is set to a true value."""
    value = os.environ.get("ENVBUILD_MIRRORS_ONLY", "")
    return value.strip().lower() not in ("", "0", "false", "no", "off")


@dataclass(frozen=True, repr=False)
class Sources:
    """The package indexes to download from, and the proxies and CA certificates to reach them.

    If a URL is None, uv or rattler uses its default URL. The URLs can contain credentials, so these
    settings are never written to a lock, an image layer, a label or a log.
    """

    index_url: str | None = None
    extra_index_urls: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    first_index: bool = False
    """Whether to take a package from the first index that has it, as uv does.

    If false, the best version on any index is taken, as pip does.
    """
    trusted_hosts: tuple[str, ...] = ()
    """The hosts whose TLS certificates are not checked."""
    torch_index: str | None = None
    """A mirror of PyTorch's own index."""
    conda_channel: str | None = None
    """A mirror of conda-forge."""
    wheel_urls: tuple[str, ...] = ()
    """The URLs that requirements name directly, as in ``name @ url``."""
    ca_files: tuple[str, ...] = ()
    proxies: dict[str, str] = field(default_factory=dict)
    """The proxy settings, keyed by lower-case variable name, such as ``https_proxy``."""
    mirrors_only: bool = False
    """Whether it is forbidden to contact a framework vendor's site, such as PyTorch's index."""
    is_index_chosen: bool = False
    """Whether ``index_url`` comes from a flag or a project, and not from the machine's settings."""
    package_pages: tuple[tuple[str, str], ...] = ()
    """A (package, page URL) pair for each package that must come from a particular index.

    Each of these pages is also in ``find_links``.
    """
    other_channels: ChannelSettings = field(default_factory=ChannelSettings)
    """Where the conda channels other than conda-forge are."""
    page_cache: PageCache | None = field(default=None, compare=False)
    """If set, the locks that use these settings share the index pages that they have read."""

    @classmethod
    def discover(
        cls,
        *,
        index_url: str | None = None,
        extra_index_urls: Sequence[str] = (),
        find_links: Sequence[str] = (),
        no_index: bool = False,
        trusted_hosts: Sequence[str] = (),
        torch_index: str | None = None,
        mirrors_only: bool = False,
    ) -> Self:
        """Read this machine's pip, uv and conda settings, and combine them with the arguments.

        The arguments act like pip's flags: ``index_url`` replaces the configured index, and the
        lists are added to the configured lists.
        """
        pip = read_pip_settings()
        uv = read_uv_settings()
        conda = read_conda_settings()

        given_extras = [urls.parse_location(text) for text in extra_index_urls]
        given_links = [urls.parse_location(text) for text in find_links]
        given_index = _parse_optional_location(index_url)
        for url in [*given_extras, *given_links, given_index]:
            if url and urls.is_missing_path(url):
                raise BadInputError(
                    f"The package index {urls.local_path(url)} does not exist.",
                    "Give a folder, or a URL that starts with https://",
                )

        # pip and uv search extra indexes by different rules, so their lists are never mixed.
        installer = uv if uv.extra_index_urls else pip
        ca_files = [*map(os.environ.get, _CA_VARIABLES), pip.ca_file, conda.ca_file]
        return cls(
            index_url=given_index or _parse_optional_location(uv.index_url or pip.index_url),
            extra_index_urls=_merge_locations(given_extras, installer.extra_index_urls),
            find_links=_merge_locations(given_links, [*uv.find_links, *pip.find_links]),
            no_index=no_index or uv.no_index or pip.no_index,
            first_index=installer.first_index and not given_extras,
            trusted_hosts=(*trusted_hosts, *uv.trusted_hosts, *pip.trusted_hosts),
            torch_index=_parse_optional_location(torch_index),
            conda_channel=_parse_optional_location(conda.channel),
            other_channels=conda.other_channels,
            ca_files=tuple(path for path in ca_files if path and Path(path).is_file()),
            proxies=_find_proxies(pip, conda),
            mirrors_only=mirrors_only or mirrors_only_from_environment(),
            is_index_chosen=bool(index_url),
        )

    @property
    def vendor_allowed(self) -> bool:
        """Whether envbuild may use a framework vendor's own index, such as PyTorch's.

        With ``mirrors_only``, this is allowed only if the user has given a mirror of that index.
        """
        return self.torch_index is not None or not self.mirrors_only

    @property
    def python_urls(self) -> list[str]:
        """The URLs of all configured indexes and find-links pages for Python packages."""
        candidates = (self.index_url, *self.extra_index_urls, *self.find_links, self.torch_index)
        return [url for url in candidates if url]

    @property
    def all_urls(self) -> list[str]:
        """Every URL in these settings, including those of conda channels and proxies."""
        channels = [self.conda_channel, self.other_channels.alias]
        channels += [url for _, url in self.other_channels.urls]
        others = (*self.wheel_urls, *channels, *self.proxies.values())
        return [url for url in (*self.python_urls, *others) if url and "://" in url]

    def with_channels(self, channels: Sequence[str], matrix: Matrix) -> Self:
        """Return a copy that also knows the URLs among a request's conda channels.

        A URL on conda's default server, or of a well-known public channel, counts only as the
        channel's name. This machine's mirror of that channel is then used.
        """
        given: dict[str, str] = {}
        for channel in channels:
            if not is_location(channel) or find_public_channel(channel, matrix):
                continue
            name = channel_name(channel)
            if channel == default_channel_url(name):
                continue
            url = urls.parse_location(os.path.expandvars(channel))
            if given.setdefault(name, url) != url:
                raise BadInputError(
                    f"Two conda channels have the name {name}, so a lock cannot tell them apart.",
                    "Give one of them another name, under custom_channels in ~/.condarc.",
                )
        known = tuple(dict.fromkeys([*given.items(), *self.other_channels.urls]))
        return replace(
            self,
            conda_channel=given.get(CONDA_FORGE, self.conda_channel),
            other_channels=self.other_channels._replace(urls=known),
        )

    def conda_channel_url(self, name: str) -> str:
        """Return the URL of a conda channel: the user's own, or else the public one.

        With ``mirrors_only``, raise ``UnavailableError`` for a channel that has no URL in the
        user's settings. conda-forge is an exception, since every image needs it for Python.
        """
        if name == CONDA_FORGE:
            return (self.conda_channel or default_channel_url(name)).rstrip("/")
        url = self.other_channels.find_url(name)
        if url is None and self.mirrors_only:
            raise UnavailableError(
                f"Only mirrors may be used, and none is set for the conda channel {name}.",
                "Give its URL with --channel, or under custom_channels in ~/.condarc.",
            )
        return url or default_channel_url(name)

    def vendor_url(self, variant: str) -> str | None:
        """Return the mirror of PyTorch's index for a variant such as ``cu126``, if there is one."""
        if self.torch_index is None:
            return None
        # The user may have given the root of the mirror, or the URL of any variant.
        root = re.sub(r"/cu[0-9]+$", "", self.torch_index.rstrip("/"))
        return f"{root}/{variant}"

    def redact(self, text: str) -> str:
        """Return the text with all credentials removed."""
        return urls.redact(text, self.all_urls)


def _parse_optional_location(text: str | None) -> str | None:
    return urls.parse_location(text) if text else None


def _merge_locations(given: Sequence[str], configured: Sequence[str]) -> tuple[str, ...]:
    """Join the URLs ``given`` as arguments and those ``configured`` in pip's or uv's settings.

    As in pip, a configured folder that does not exist is skipped.
    """
    existing = [u for u in map(urls.parse_location, configured) if not urls.is_missing_path(u)]
    return tuple(dict.fromkeys([*given, *existing]))


def _find_proxies(pip: InstallerSettings, conda: CondaSettings) -> dict[str, str]:
    """Return the proxies. The environment overrides pip's settings, which override conda's."""
    proxies = dict(conda.proxies)
    if pip.proxy:
        proxies |= {"http_proxy": pip.proxy, "https_proxy": pip.proxy}
    for name in _PROXY_VARIABLES:
        value = os.environ.get(name) or os.environ.get(name.upper())
        if value:
            proxies[name] = value
    for name, value in proxies.items():
        # pip and curl accept user:password@host:port, but redaction recognises only URLs.
        if name != "no_proxy" and "://" not in value:
            proxies[name] = f"http://{value}"
    return proxies
