"""Read uv's settings, from ``uv.toml``, ``pyproject.toml`` and its ``UV_*`` variables."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from envbuild.indexes.pip_config import InstallerSettings, system_config_folders, user_config_folder
from envbuild.util.errors import BadInputError
from envbuild.util.textfile import read_text


class _UvIndex(msgspec.Struct):
    """One ``[[index]]`` table."""

    url: str
    name: str = ""
    default: bool = False
    explicit: bool = False
    format: str = "simple"


class _UvConfig(msgspec.Struct, rename="kebab"):
    """The settings that envbuild reads from one of uv's configuration files."""

    index: list[_UvIndex] = msgspec.field(default_factory=list)
    index_url: str | None = None
    extra_index_url: list[str] = msgspec.field(default_factory=list)
    find_links: list[str] = msgspec.field(default_factory=list)
    allow_insecure_host: list[str] = msgspec.field(default_factory=list)
    index_strategy: str | None = None
    no_index: bool = False


def read_uv_settings() -> InstallerSettings:
    """Return the settings that ``uv pip`` would use in the current folder."""
    configs = [(Path(), _read_environment())]
    configs += [(path.parent, _read_config_file(path)) for path in _list_config_files()]
    settings = InstallerSettings()
    strategy = None
    # For a single value the first configuration wins, and lists are joined.
    for folder, config in configs:
        strategy = strategy or config.index_strategy
        for index in config.index:
            if index.explicit:
                continue
            url = with_index_login(_resolve_path(folder, index.url), index.name)
            if index.format == "flat":
                settings.find_links.append(url)
            elif index.default:
                settings.index_url = settings.index_url or url
            else:
                settings.extra_index_urls.append(url)
        if config.index_url and not settings.index_url:
            settings.index_url = _resolve_path(folder, config.index_url)
        settings.extra_index_urls += [_resolve_path(folder, url) for url in config.extra_index_url]
        settings.find_links += [_resolve_path(folder, link) for link in config.find_links]
        settings.trusted_hosts += config.allow_insecure_host
        settings.no_index |= config.no_index
    settings.first_index = strategy != "unsafe-best-match"
    return settings


def with_index_login(url: str, index_name: str) -> str:
    """Add the login for a named uv index to its URL, if the environment has such a login.

    The login is read from ``UV_INDEX_<NAME>_USERNAME`` and ``UV_INDEX_<NAME>_PASSWORD``.
    """
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", index_name).upper()
    user = os.environ.get(f"{prefix}_USERNAME", "")
    password = os.environ.get(f"{prefix}_PASSWORD", "")
    if not index_name or not (user or password):
        return url
    return url.replace("://", f"://{quote(user, safe='')}:{quote(password, safe='')}@", 1)


def _read_environment() -> _UvConfig:
    indexes = []
    for variable, is_default in (("UV_DEFAULT_INDEX", True), ("UV_INDEX", False)):
        for item in os.environ.get(variable, "").split():
            named = re.fullmatch(r"(?P<name>[\w.-]+)=(?P<url>.+)", item)
            if named:
                indexes.append(_UvIndex(named["url"], named["name"], default=is_default))
            else:
                indexes.append(_UvIndex(item, default=is_default))
    return _UvConfig(
        index=indexes,
        index_url=os.environ.get("UV_INDEX_URL"),
        extra_index_url=os.environ.get("UV_EXTRA_INDEX_URL", "").split(),
        find_links=[link for link in os.environ.get("UV_FIND_LINKS", "").split(",") if link],
        allow_insecure_host=os.environ.get("UV_INSECURE_HOST", "").split(),
        index_strategy=os.environ.get("UV_INDEX_STRATEGY"),
    )


def _list_config_files() -> list[Path]:
    """Return the paths where uv looks for settings: project first, then user, then system."""
    chosen = os.environ.get("UV_CONFIG_FILE")
    if chosen:
        return [Path(os.path.expanduser(chosen))]
    if os.environ.get("UV_NO_CONFIG", "0").lower() not in ("", "0", "false"):
        return []
    folders = [user_config_folder(), *system_config_folders(), Path("/etc")]
    shared_files = [folder / "uv/uv.toml" for folder in folders]
    for folder in (Path.cwd(), *Path.cwd().parents):
        for name in ("uv.toml", "pyproject.toml"):
            if _read_uv_table(folder / name):
                return [folder / name, *shared_files]
    return shared_files


def _read_config_file(path: Path) -> _UvConfig:
    table = _read_uv_table(path)
    try:
        # The [pip] table overrides the top level for `uv pip` commands.
        return msgspec.convert(table | table.get("pip", {}), _UvConfig)
    except (msgspec.ValidationError, TypeError) as error:
        raise BadInputError(f"uv's settings in {path} are invalid: {error}.") from error


def _read_uv_table(path: Path) -> dict[str, Any]:
    """Return the whole of a ``uv.toml``, or the ``tool.uv`` table of a ``pyproject.toml``."""
    if not os.path.isfile(path):
        return {}
    is_pyproject = path.name == "pyproject.toml"
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        # A pyproject.toml in some parent folder may have nothing to do with this command.
        if is_pyproject:
            return {}
        raise BadInputError(f"uv's settings in {path} are not valid TOML: {error}.") from error
    if not is_pyproject:
        return document
    match document:
        case {"tool": {"uv": dict(table)}}:
            return table
    return {}


def _resolve_path(folder: Path, location: str) -> str:
    """Return ``location`` joined to ``folder``, the folder of the config file that names it.

    A URL, an absolute path or a path that starts with ``~`` is returned unchanged.
    """
    if ":" in location or location.startswith("~"):
        return location
    return str(folder / location)
