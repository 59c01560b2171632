"""The user's package sources, gathered from flags and from pip's, uv's and conda's settings."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from envbuild.indexes import urls
from envbuild.indexes.conda_config import conda_settings
from envbuild.indexes.pip_config import pip_settings
from envbuild.indexes.uv_config import uv_settings
from envbuild.util.errors import BadInputError

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def mirrors_only_from_environment() -> bool:
    value = os.environ.get("ENVBUILD_MIRRORS_ONLY", "")
    return value.strip().lower() not in ("", "0", "false", "no", "off")


@dataclass(frozen=True, repr=False)
class Sources:
    """Where to download from. None stands for each client's own default.

    The URLs can hold credentials, so none of this goes into a lock, layer, label or log.
    """

    index_url: str | None = None
    extra_index_urls: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    first_index: bool = False
    """Take a package from the first index that has it, as uv does. pip takes the best of all."""
    trusted_hosts: tuple[str, ...] = ()
    torch_index: str | None = None
    conda_channel: str | None = None
    wheel_urls: tuple[str, ...] = ()
    """The wheels that requirements name directly."""
    ca_files: tuple[str, ...] = ()
    proxies: dict[str, str] = field(default_factory=dict)
    mirrors_only: bool = False
    is_index_chosen: bool = False
    """Whether ``index_url`` was named for this request, rather than by the machine's settings."""
    package_pages: tuple[tuple[str, str], ...] = ()
    """The packages that must come from one index, each with its page among ``find_links``."""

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
        """This machine's settings, with the arguments on top of them as pip would put them."""
        pip, uv, conda = pip_settings(), uv_settings(), conda_settings()
        # The two search their extra indexes by different rules, so they are never mixed.
        own = uv if uv.extra_index_urls else pip
        index = index_url or uv.index_url or pip.index_url
        extras = [urls.parse_location(text) for text in extra_index_urls]
        links = [urls.parse_location(text) for text in find_links]
        given = [*extras, *links, *([urls.parse_location(index_url)] if index_url else [])]
        if missing := next(filter(urls.is_missing_path, given), None):
            raise BadInputError(
                f"The package source {urls.local_path(missing)} does not exist.",
                "Give a folder, or a URL that starts with https://",
            )
        proxies = conda.proxies | (
            {"http_proxy": pip.proxy, "https_proxy": pip.proxy} if pip.proxy else {}
        )
        for name in _PROXY_VARIABLES:
            if value := os.environ.get(name) or os.environ.get(name.upper()):
                proxies[name] = value
        authorities = [*map(os.environ.get, _CA_VARIABLES), pip.ca_file, conda.ca_file]
        return cls(
            index_url=urls.parse_location(index) if index else None,
            extra_index_urls=_present(extras, own.extra_index_urls),
            find_links=_present(links, [*uv.find_links, *pip.find_links]),
            no_index=no_index or uv.no_index or pip.no_index,
            first_index=own.first_index and not extras,
            trusted_hosts=(*trusted_hosts, *uv.trusted_hosts, *pip.trusted_hosts),
            torch_index=urls.parse_location(torch_index) if torch_index else None,
            conda_channel=urls.parse_location(conda.channel) if conda.channel else None,
            ca_files=tuple(path for path in authorities if path and Path(path).is_file()),
            proxies={name: _proxy(name, value) for name, value in proxies.items()},
            mirrors_only=mirrors_only or mirrors_only_from_environment(),
            is_index_chosen=bool(index_url),
        )

    @property
    def vendor_allowed(self) -> bool:
        """Whether builds that only their vendor's index offers can be had."""
        return self.torch_index is not None or not self.mirrors_only

    @property
    def python_urls(self) -> list[str]:
        """Every place for wheels that is not a default."""
        found = (self.index_url, *self.extra_index_urls, *self.find_links, self.torch_index)
        return [url for url in found if url]

    @property
    def all_urls(self) -> list[str]:
        found = (*self.python_urls, *self.wheel_urls, self.conda_channel, *self.proxies.values())
        return [url for url in found if url and "://" in url]

    def vendor_url(self, variant: str) -> str | None:
        """The mirror's index for one variant, whether the user named a variant's or their root."""
        if self.torch_index is None:
            return None
        root = re.sub(r"/cu[0-9]+$", "", self.torch_index.rstrip("/"))
        return f"{root}/{variant}"

    def redact(self, text: str) -> str:
        """The text with every credential taken out."""
        return urls.redact(text, self.all_urls)


def _proxy(name: str, value: str) -> str:
    """pip and curl take ``user:password@host:port``; redaction needs it to be a URL."""
    return value if name == "no_proxy" or "://" in value else f"http://{value}"


def _present(given: Sequence[str], configured: Sequence[str]) -> tuple[str, ...]:
    """Like pip, pass over a configured folder that is not there."""
    located = (urls.parse_location(text) for text in configured)
    return tuple(
        dict.fromkeys([*given, *(url for url in located if not urls.is_missing_path(url))])
    )
