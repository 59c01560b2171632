"""uv's settings, from ``uv.toml``, ``pyproject.toml`` and its ``UV_*`` variables."""

import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from envbuild.indexes.pip_config import IndexSettings, config_folders
from envbuild.util.errors import BadInputError
from envbuild.util.textfile import read_text


class _Index(msgspec.Struct):
    url: str
    name: str = ""
    default: bool = False
    explicit: bool = False
    format: str = "simple"


class _File(msgspec.Struct, rename="kebab"):
    index: list[_Index] = msgspec.field(default_factory=list)
    index_url: str | None = None
    extra_index_url: list[str] = msgspec.field(default_factory=list)
    find_links: list[str] = msgspec.field(default_factory=list)
    allow_insecure_host: list[str] = msgspec.field(default_factory=list)
    index_strategy: str | None = None
    no_index: bool = False


def uv_settings() -> IndexSettings:
    found = IndexSettings()
    strategy = None
    for folder, file in [(Path(), _environment()), *_files()]:
        strategy = strategy or file.index_strategy
        for index in file.index:
            url = with_index_login(_beside(folder, index.url), index.name)
            if index.explicit:
                continue
            if index.format == "flat":
                found.find_links.append(url)
            elif index.default:
                found.index_url = found.index_url or url
            else:
                found.extra_index_urls.append(url)
        found.index_url = found.index_url or (file.index_url and _beside(folder, file.index_url))
        found.extra_index_urls += [_beside(folder, url) for url in file.extra_index_url]
        found.find_links += [_beside(folder, link) for link in file.find_links]
        found.trusted_hosts += file.allow_insecure_host
        found.no_index |= file.no_index
    found.first_index = strategy != "unsafe-best-match"
    return found


def _environment() -> _File:
    def indexes(variable: str, default: bool) -> Iterator[_Index]:
        for item in os.environ.get(variable, "").split():
            named = re.fullmatch(r"([\w.-]+)=(.+)", item)
            yield _Index(named[2], named[1], default) if named else _Index(item, "", default)

    return _File(
        index=[*indexes("UV_DEFAULT_INDEX", True), *indexes("UV_INDEX", False)],
        index_url=os.environ.get("UV_INDEX_URL"),
        extra_index_url=os.environ.get("UV_EXTRA_INDEX_URL", "").split(),
        find_links=[link for link in os.environ.get("UV_FIND_LINKS", "").split(",") if link],
        allow_insecure_host=os.environ.get("UV_INSECURE_HOST", "").split(),
        index_strategy=os.environ.get("UV_INDEX_STRATEGY"),
    )


def _files() -> Iterator[tuple[Path, _File]]:
    """In uv's order: the nearest project's, the user's, then the system's."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        paths = [Path(os.path.expanduser(chosen))]
    elif os.environ.get("UV_NO_CONFIG", "0").lower() not in ("", "0", "false"):
        paths = []
    else:
        system, user = config_folders()
        near = (
            d / n for d in (Path.cwd(), *Path.cwd().parents) for n in ("uv.toml", "pyproject.toml")
        )
        project = next((path for path in near if _table(path)), None)
        paths = [project] if project else []
        paths += [folder / "uv/uv.toml" for folder in (user, *system, Path("/etc"))]
    for path in paths:
        table = _table(path)
        try:
            yield path.parent, msgspec.convert(table | table.get("pip", {}), _File)
        except (msgspec.ValidationError, TypeError) as error:
            raise BadInputError(f"uv's settings in {path} are invalid: {error}.") from error


def _table(path: Path) -> dict[str, Any]:
    if not os.path.isfile(path):
        return {}
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        if path.name == "pyproject.toml":
            return {}
        raise BadInputError(f"uv's settings in {path} are not valid TOML: {error}.") from error
    for key in ("tool", "uv") if path.name == "pyproject.toml" else ():
        document = inner if isinstance(inner := document.get(key), dict) else {}
    return document


def _beside(folder: Path, url: str) -> str:
    return url if ":" in url or url.startswith("~") else str(folder / url)


def with_index_login(url: str, name: str) -> str:
    """Return the URL with the login that uv's variables give for the index of this name."""
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", name).upper()
    user, password = (os.environ.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD"))
    if not name or not (user or password):
        return url
    return url.replace("://", f"://{quote(user, safe='')}:{quote(password, safe='')}@", 1)
