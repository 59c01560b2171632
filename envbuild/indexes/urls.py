"""URLs of package sources, and the credentials in them."""

import ipaddress
import netrc
import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from envbuild.model.request import without_secrets
from envbuild.util.errors import BadInputError, quoted

_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
_CONDA_TOKEN = re.compile(r"(?<=/t/)[\w-]{8,}(?=/)")


def parse_location(text: str) -> str:
    """A source as a URL, with its login from ``.netrc`` if it has one there."""
    text = text.strip()
    # A URL with its scheme left off or mistyped must not become a folder, whose name is shown.
    url_like = re.match(r"[A-Za-z][A-Za-z0-9+.-]*://|[^/]*:.*@|(?i:https?|file):", text)
    if not url_like and "://" not in text and text.isprintable():
        return Path(os.path.expanduser(text)).absolute().as_uri()
    try:
        parts = urlsplit(text)
        _ = parts.port
    except ValueError:
        parts = urlsplit("")
    remote = parts.scheme in ("http", "https") and parts.hostname
    if not text.isprintable() or not (remote or parts.scheme == "file"):
        raise BadInputError(
            f"{quoted(without_secrets(text))} is not an http(s) URL or a folder.",
            "Percent-encode any special characters in a password.",
        )
    if remote and "@" not in parts.netloc and (login := _netrc_login(parts.hostname or "")):
        text = text.replace("://", f"://{login}@", 1)
    # uv takes its lists of URLs apart at spaces and commas.
    return text.replace(" ", "%20").replace(",", "%2C")


def _netrc_login(host: str) -> str | None:
    try:
        entry = netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts.get(host)
    except (OSError, ValueError, netrc.NetrcParseError):
        return None
    return entry and f"{quote(entry[0], safe='')}:{quote(entry[2] or '', safe='')}"


def file_name(url: str) -> str:
    return Path(unquote(urlsplit(url).path)).name


def local_path(url: str) -> Path | None:
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None


def is_missing_path(url: str) -> bool:
    path = local_path(url)
    return path is not None and not os.path.exists(path)


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def without_credentials(text: str) -> str:
    return _CONDA_TOKEN.sub("****", _USERINFO.sub("", text))


def redact(text: str, known: Iterable[str]) -> str:
    """Remove the login from every URL in ``text``, and the known passwords wherever they are."""
    text = without_credentials(text)
    for url in known:
        login = _USERINFO.search(url)
        # Either half can be the token. A short one could be a piece of any word or version, and
        # hiding that would name it.
        user, _, password = login[0].removesuffix("@").partition(":") if login else ("", "", "")
        for secret in (password, user if password in ("", "x-oauth-basic") else ""):
            if len(secret) >= 8:
                text = text.replace(secret, "****").replace(unquote(secret), "****")
    return text


location = parse_location  # ALIAS
is_missing = is_missing_path  # ALIAS
