"""Parse direct requirements: those that point to a git repository, a source archive or a folder.

Each is stored as ``name @ url``, so that it can be handled like any other requirement. If the user
gave no name, it gets a placeholder name until the package's metadata is read.
"""

import hashlib
import os
import re
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from packaging.requirements import Requirement

UNNAMED_PREFIX = "unnamed-"
"""The start of the placeholder name for a requirement given without a name, like ``./folder``."""

_EDITABLE_FLAG = re.compile(r"(?:-e\s*|--editable[\s=]+)")
_NAME_AT_LOCATION = re.compile(
    r"(?P<name>[A-Za-z0-9._-]+) *(?P<extras>\[[^]]*\])? *@ *"
    r"(?P<location>(?:[a-z+]+://|file:|[./~]).*)"
)
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tar\.gz|tgz|tar\.bz2|tbz|tar\.xz|txz)$", re.IGNORECASE)
_TRAILING_EXTRAS = re.compile(r"(.*?)(\[[A-Za-z0-9._, -]*\])?")
_SUPPORTED_SCHEME = re.compile(r"(https?|file|git\+(https?|ssh|git|file))://")


class DirectReference(NamedTuple):
    """The git repository, source archive or folder that a requirement's URL points to."""

    kind: Literal["git", "archive", "folder"]
    location: str
    """A URL. For a repository, it has no ``git+`` prefix and no revision."""
    revision: str | None
    subdirectory: str | None
    editable: bool


def parse_direct_reference(requirement: Requirement) -> DirectReference | None:
    """Return the repository, archive or folder that a requirement points to.

    Return None if the requirement has no URL, or if its URL is that of a wheel.
    """
    if not requirement.url or _is_wheel_url(requirement.url):
        return None
    url, _, fragment = requirement.url.partition("#")
    options = dict(parse_qsl(fragment))
    subdirectory = options.get("subdirectory")
    editable = "editable" in options
    if url.startswith("git+"):
        # An @ before the path belongs to a login, and not to a revision.
        server, path = re.findall(r"git\+(\w+://[^/]*)(.*)", url)[0]
        revision = ""
        if "@" in path:
            path, _, revision = path.rpartition("@")
        return DirectReference(
            "git", server + path, unquote(revision) or None, subdirectory, editable
        )
    if url.startswith("file:") and not _ARCHIVE_SUFFIX.search(url):
        return DirectReference("folder", url, None, subdirectory, editable)
    return DirectReference("archive", url, None, subdirectory, editable)


def normalize_direct_requirement(text: str) -> str:
    """Rewrite a requirement such as ``-e ./folder`` or ``git+https://...`` as ``name @ url``.

    An ordinary requirement, such as ``numpy<2``, is returned unchanged. Raise ``ValueError``, with
    the reason, if the path or URL cannot be used.
    """
    editable = _EDITABLE_FLAG.match(text)
    body = text[editable.end() :] if editable else text
    body, *markers = re.split(r"\s+;\s*|;\s+", body, maxsplit=1)
    marker_suffix = f" ; {markers[0]}" if any(markers) else ""
    named = _NAME_AT_LOCATION.fullmatch(body)
    location = named["location"] if named else body

    if _is_wheel_url(location) or location.endswith(".whl"):
        # A wheel cannot be editable, so the flag is ignored.
        return body + marker_suffix if editable else text
    if not (editable or named or _looks_like_location(location)):
        return text

    fragment = ""
    if "://" in location or location.startswith(("git+", "file:")):
        location, _, fragment = location.partition("#")
    options = dict(parse_qsl(fragment.replace("+", "%2B")))
    location, extras = _split_extras(location)
    egg_name, egg_extras = _split_extras(options.pop("egg", ""))
    url = _location_to_url(location) + _format_fragment(options, editable=bool(editable))

    if named:
        name = named["name"]
        extras = named["extras"] or extras
    else:
        # Older releases of pip let a version follow the name in #egg=.
        name = re.split(r"[=<>]|-(?=[0-9]+\.|dev$)", egg_name)[0]
    if not name:
        url_without_login = re.sub("//[^/]*@", "//", url)
        name = UNNAMED_PREFIX + hashlib.sha256(url_without_login.encode()).hexdigest()[:8]
    return f"{name}{extras or egg_extras} @ {url}{marker_suffix}"


def _is_wheel_url(url: str) -> bool:
    return bool(re.match(r"(https?|file)://[^?#]+\.whl([?#]|$)", url))


def _looks_like_location(text: str) -> bool:
    """Return whether text is a path or a URL. As in pip, a bare word is a package's name."""
    text, _ = _split_extras(text)
    if re.match(r"[./~]|[a-z+]+://|file:|git\+", text) or _ARCHIVE_SUFFIX.search(text):
        return True
    name = re.split(r"[;@<>=]", text)[0]
    return "/" in name


def _split_extras(text: str) -> tuple[str, str]:
    """Split ``./folder[dev]`` into ``./folder`` and ``[dev]``."""
    match = _TRAILING_EXTRAS.fullmatch(text.strip())
    if not match:
        return text, ""
    return match[1], match[2] or ""


def _location_to_url(location: str) -> str:
    scp_style = re.fullmatch(r"git\+([\w.-]+@[\w.-]+):(?!//)/?(.*)", location)
    if scp_style:
        location = f"git+ssh://{scp_style[1]}/{scp_style[2]}"
    elif re.match(r"file:(?!//)", location):
        location = unquote(location.removeprefix("file:"))

    if "://" not in location:
        if ":" in location.partition("/")[0]:
            raise ValueError("it is neither a URL nor a path")
        return Path(os.path.abspath(os.path.expanduser(location))).as_uri()

    url = re.sub(r"^git://", "git+git://", location)
    if not _SUPPORTED_SCHEME.match(url):
        raise ValueError("only git, http(s) and paths can be read")
    try:
        parts = urlsplit(url)
        _ = parts.port  # Reading the port validates it.
    except ValueError:
        # The original error could quote a password.
        raise ValueError("its URL is not valid") from None
    if " " in url or not (parts.hostname or parts.scheme.endswith("file")):
        raise ValueError("its URL is not valid")
    return url


def _format_fragment(options: dict[str, str], *, editable: bool) -> str:
    """Return the ``#...`` part of a requirement's URL, such as ``#subdirectory=src&editable=1``.

    Only ``subdirectory``, ``sha256`` and ``editable`` are kept from ``options``.
    """
    subdirectory = PurePosixPath(options.get("subdirectory", "."))
    if subdirectory.is_absolute() or ".." in subdirectory.parts:
        raise ValueError("its subdirectory lies outside it")
    fields = []
    if subdirectory.parts:
        fields.append(f"subdirectory={quote(str(subdirectory))}")
    if "sha256" in options:
        fields.append(f"sha256={quote(options['sha256'])}")
    if editable or "editable" in options:
        fields.append("editable=1")
    return "#" + "&".join(fields) if fields else ""
