"""Name conda channels, and find their URLs in the user's settings.

A lock has only a channel's name. Its URL, which may hold a login, comes from the machine's conda
settings or from the request.
"""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from envbuild.indexes import urls
from envbuild.matrix.schema import PublicChannels, matches_patterns
from envbuild.matrix.tables import Matrix

DEFAULTS = "defaults"
"""conda's name for Anaconda's own channels."""
NO_DEFAULTS = "nodefaults"
"""In a list of channels, this word turns off the channels of the user's conda settings."""
# A company's own channel may be in a folder named pkgs too.
_ANACONDAS_CHANNELS = "pkgs/(?:main|r|msys2|free|pro|mro|mro-archive|archive)"


class ChannelSettings(NamedTuple):
    """What the user's settings say about the channels other than conda-forge."""

    alias: str | None = None
    """conda's ``channel_alias``: the server for the channels that have no URL in ``urls``."""
    urls: tuple[tuple[str, str], ...] = ()
    """(name, URL) pairs. If a name occurs twice, the first URL is used."""
    groups: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Names that stand for several channels, such as ``defaults``, each with those channels."""
    searched: tuple[str, ...] = ()
    """The channels that conda searches after those of a request, by name or URL."""

    def find_url(self, name: str) -> str | None:
        """Return the URL that the settings give for a channel, or None if they give none."""
        for known_name, url in self.urls:
            # A channel's URL also serves its labels, such as nvidia/label/cuda-12.1.0.
            if name == known_name or name.startswith(f"{known_name}/"):
                return url + name.removeprefix(known_name)
        return f"{self.alias}/{name}" if self.alias else None


def is_location(channel: str) -> bool:
    """Return whether a channel is given by its URL or folder, and not by its name."""
    return "://" in channel or channel.startswith("/")


def channel_name(channel: str) -> str:
    """Return the name of a channel that is given by its name, URL or folder.

    That is the end of the URL's path, which holds no host, login or token.
    """
    if not is_location(channel):
        return channel
    path = re.sub(r"/t/[^/]+", "", unquote(urlsplit(channel).path)).rstrip("/")
    match = re.search(rf"(?:^|/)({_ANACONDAS_CHANNELS}|[^/]+/label/[^/]+|[^/]+)\Z", path)
    name = re.sub(r"[^A-Za-z0-9._/-]|(?<![^/])[.-]", "_", match[1]) if match else "unnamed"
    return name[:100]


def default_channel_url(name: str) -> str:
    """Return a channel's URL on the server that conda uses unless it is told otherwise."""
    # Imported here, because rattler is slow to load.
    from rattler import Channel

    return Channel(name).base_url.rstrip("/")


def find_public_channel(channel: str, matrix: Matrix) -> PublicChannels | None:
    """Return the matrix's row for a well-known public channel, or None for any other channel.

    A URL counts only if it is the channel's public one or a well-known mirror. A company's own
    channel may have any name, even ``nvidia``.
    """
    name = channel_name(channel)
    for row in matrix.public_channels:
        if not any(matches_patterns(each, row.channels) for each in (name, name.split("/")[0])):
            continue
        if not is_location(channel) or channel == default_channel_url(name):
            return row
        has_login = urls.without_credentials(channel) != channel
        is_remote = channel.startswith("http") and not urls.is_loopback(channel)
        if is_remote and not has_login and matches_patterns(channel, row.places):
            return row
    return None
