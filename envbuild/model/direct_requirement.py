"""Requirements that say where their source is: a git repository, an archive or a folder.

Each is kept as ``name @ url``, so that it passes wherever a requirement does. Only its files can
tell the name of one that was given without, so until they are read it has a made-up one.
"""

import hashlib
import os
import re
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from packaging.requirements import Requirement

UNNAMED = "unnamed-"
_EDITABLE = re.compile(r"(?:-e\s*|--editable[\s=]+)")
_NAMED = re.compile(r"(?P<name>[A-Za-z0-9._-]+) *(?P<extras>\[[^]]*\])? *@ *(?P<rest>[^ ].*)")
_ARCHIVE = re.compile(r"\.(zip|tar|tar\.gz|tgz|tar\.bz2|tbz|tar\.xz|txz)$", re.IGNORECASE)
_EXTRAS = re.compile(r"(.*?)(\[[A-Za-z0-9._, -]*\])?")
_SCHEMES = re.compile(r"(https?|file|git\+(https?|ssh|git|file))://")


class Direct(NamedTuple):
    kind: Literal["git", "archive", "folder"]
    location: str
    """A URL. For git it is the one that git takes."""
    revision: str | None
    subdirectory: str | None
    editable: bool


def is_wheel(url: str) -> bool:
    return bool(re.match(r"(https?|file)://[^?#]+\.whl([?#]|$)", url))


def direct_of(item: Requirement) -> Direct | None:
    """None for a requirement that an index or a wheel serves."""
    if not item.url or is_wheel(item.url):
        return None
    place, _, fragment = item.url.partition("#")
    options = dict(parse_qsl(fragment))
    rest = (options.get("subdirectory"), "editable" in options)
    if place.startswith("git+"):
        start, path = re.findall(r"git\+(\w+://[^/]*)(.*)", place)[0]
        path, _, revision = path.rpartition("@") if "@" in path else (path, "", "")
        return Direct("git", start + path, unquote(revision) or None, *rest)
    is_folder = place.startswith("file:") and not _ARCHIVE.search(place)
    return Direct("folder" if is_folder else "archive", place, None, *rest)


def spelled_out(text: str) -> str:
    """What pip takes for a source, as ``name @ url``. Any other text is left as it is.

    Raises ``ValueError`` with the reason where it is a source that cannot be used.
    """
    editable = _EDITABLE.match(text)
    given = text[editable.end() :] if editable else text
    given, marker = [*re.split(r"\s+;\s*|;\s+", given, maxsplit=1), ""][:2]
    named = _NAMED.fullmatch(given)
    if named and not re.match(r"[a-z+]+://|file:|[./~]", named["rest"]):
        named = None
    place = named["rest"] if named else given
    if is_wheel(place) or place.endswith(".whl") or not (editable or named or _is_place(place)):
        return given + (f" ; {marker}" if marker else "") if editable else text
    is_url = "://" in place or place.startswith(("git+", "file:"))
    place, _, fragment = place.partition("#") if is_url else (place, "", "")
    options = dict(parse_qsl(fragment.replace("+", "%2B")))
    place, extras = _split_extras(place)
    name, egg_extras = _split_extras(options.pop("egg", ""))
    url = _url(place) + _fragment(options, editable=bool(editable))
    # Older releases of pip let a version follow the name.
    name = named["name"] if named else re.split(r"[=<>]|-(?=[0-9]+\.|dev$)", name)[0]
    name = name or UNNAMED + hashlib.sha256(re.sub("//[^/]*@", "//", url).encode()).hexdigest()[:8]
    extras = (named and named["extras"]) or extras or egg_extras
    return f"{name}{extras} @ {url}" + (f" ; {marker}" if marker else "")


def _is_place(text: str) -> bool:
    """As for pip, a bare word is a package's name even where a folder has it too."""
    bare = _split_extras(text)[0]
    is_path = "/" in re.split(r"[;@<>=]", bare)[0] or _ARCHIVE.search(bare)
    return bool(re.match(r"[./~]|[a-z+]+://|file:|git\+", bare) or is_path)


def _split_extras(text: str) -> tuple[str, str]:
    found = _EXTRAS.fullmatch(text.strip())
    return (found[1], found[2] or "") if found else (text, "")


def _url(place: str) -> str:
    if re.match(r"file:(?!//)", place):
        place = unquote(place.removeprefix("file:"))
    elif scp := re.fullmatch(r"git\+([\w.-]+@[\w.-]+):(?!//)/?(.*)", place):
        place = f"git+ssh://{scp[1]}/{scp[2]}"
    if "://" not in place:
        if ":" in place.partition("/")[0]:
            raise ValueError("it is neither a URL nor a path")
        return Path(os.path.abspath(os.path.expanduser(place))).as_uri()
    place = re.sub(r"^git://", "git+git://", place)
    if not _SCHEMES.match(place):
        raise ValueError("only git, http(s) and paths can be read")
    try:
        parts = urlsplit(place)
        _ = parts.port
    except ValueError:
        raise ValueError("its URL is not valid") from None
    if " " in place or not (parts.hostname or parts.scheme.endswith("file")):
        raise ValueError("its URL is not valid")
    return place


def _fragment(options: dict[str, str], *, editable: bool) -> str:
    folder = PurePosixPath(options.get("subdirectory", "."))
    if folder.is_absolute() or ".." in folder.parts:
        raise ValueError("its subdirectory lies outside it")
    words = [f"subdirectory={quote(str(folder))}"] if folder.parts else []
    words += [f"sha256={quote(options['sha256'])}"] if "sha256" in options else []
    words += ["editable=1"] if editable or "editable" in options else []
    return "#" + "&".join(words) if words else ""
