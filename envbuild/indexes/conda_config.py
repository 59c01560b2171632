"""Read conda's and mamba's settings: channels and their mirrors, CA certificates and proxies."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from envbuild.indexes import urls
from envbuild.indexes.conda_channels import DEFAULTS, ChannelSettings, channel_name, is_location
from envbuild.indexes.pip_config import user_config_folder
from envbuild.util.errors import BadInputError
from envbuild.util.textfile import read_text

_CHANNEL = "conda-forge"


class CondaSettings(NamedTuple):
    """The settings of conda and mamba that envbuild follows."""

    channel: str | None
    """The URL of a mirror of conda-forge."""
    other_channels: ChannelSettings
    ca_file: str | None
    proxies: dict[str, str]
    """The proxy URLs, keyed by environment variable name, such as ``https_proxy``."""


def read_conda_settings() -> CondaSettings:
    """Read the ``.condarc`` files, and the environment variables that override them."""
    config: dict[str, Any] = {}
    for path in filter(os.path.isfile, _list_config_files()):
        for key, value in _read_condarc(path).items():
            config[key] = _merge_values(config.get(key), value)
    for tool in ("CONDA", "MAMBA"):
        alias = os.environ.get(f"{tool}_CHANNEL_ALIAS")
        if alias:
            config["channel_alias"] = alias
        channels = os.environ.get(f"{tool}_CHANNELS")
        if channels:
            config["channels"] = channels.split(",")

    channel = _find_channel_url(config)
    # ssl_verify is either a boolean or the path of a CA certificate.
    ssl_verify = os.environ.get("CONDA_SSL_VERIFY") or config.get("ssl_verify")
    servers = _get_mapping(config, "proxy_servers")
    proxies = {}
    for scheme in ("http", "https"):
        if servers.get(scheme):
            proxies[f"{scheme}_proxy"] = str(servers[scheme])
    return CondaSettings(
        channel=os.path.expandvars(channel) if channel else None,
        other_channels=_read_channel_settings(config),
        ca_file=os.path.expanduser(ssl_verify) if isinstance(ssl_verify, str) else None,
        proxies=proxies,
    )


def _merge_values(earlier: object, later: object) -> object:
    """Merge one setting from two files as conda does: lists and mappings are combined."""
    if isinstance(earlier, list) and isinstance(later, list):
        return later + earlier
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | later
    return later


def _find_channel_url(config: dict[str, Any]) -> str | None:
    """Return the URL that conda's settings give for conda-forge, or None if they give none.

    A setting that names conda-forge takes precedence over ``channel_alias``, which applies to all
    channels.
    """
    for key in ("mirrored_channels", "custom_multichannels"):
        mirrors = _get_mapping(config, key).get(_CHANNEL)
        if isinstance(mirrors, list) and mirrors and "://" in str(mirrors[0]):
            return str(mirrors[0]).rstrip("/")
    channels = config.get("channels")
    if not isinstance(channels, list):
        channels = [channels]
    for channel in map(str, channels):
        last_part = channel.rstrip("/").rpartition("/")[2]
        if "://" in channel and _CHANNEL in last_part:
            return channel.strip().rstrip("/")
    root = _get_mapping(config, "custom_channels").get(_CHANNEL) or config.get("channel_alias")
    return f"{str(root).rstrip('/')}/{_CHANNEL}" if root else None


def _read_channel_settings(config: dict[str, Any]) -> ChannelSettings:
    """Return what conda's settings say about the channels other than conda-forge."""
    channel_urls = []
    for name, mirrors in _get_mapping(config, "mirrored_channels").items():
        channel_urls += [(str(name), url) for url in _list_channels(mirrors)[:1]]
    for name, root in _get_mapping(config, "custom_channels").items():
        channel_urls += [(str(name), f"{url}/{name}") for url in _list_channels(root)]

    searched = _list_channels(config.get("channels"))
    groups = {DEFAULTS: _list_channels(config.get("default_channels"))}
    for name, members in _get_mapping(config, "custom_multichannels").items():
        groups[str(name)] = _list_channels(members)
    for channels in (searched, *groups.values()):
        channel_urls += [(channel_name(channel), channel) for channel in channels]

    aliases = _list_channels(config.get("channel_alias"))
    return ChannelSettings(
        alias=_parse_channel_url(aliases[0]) if aliases else None,
        urls=tuple(
            (name, _parse_channel_url(url)) for name, url in channel_urls if is_location(url)
        ),
        groups=tuple(
            (name, tuple(map(channel_name, members)))
            for name, members in groups.items()
            if members and name != _CHANNEL
        ),
        # A mirror of conda-forge may have a longer name, such as conda-forge-remote.
        searched=tuple(
            _CHANNEL if is_location(channel) and _CHANNEL in channel_name(channel) else channel
            for channel in searched
        ),
    )


def _list_channels(setting: object) -> list[str]:
    """Return a setting that is one channel or a list of channels as a list."""
    values = setting if isinstance(setting, list) else [setting]
    return [os.path.expandvars(str(value)).strip().rstrip("/") for value in values if value]


def _parse_channel_url(url: str) -> str:
    # rattler also reads schemes such as s3:// and oci://, which envbuild does not check.
    return urls.parse_location(url) if url.startswith(("http", "file:", "/")) else url


def _get_mapping(config: dict[str, Any], key: str) -> dict[str, Any]:
    value = config.get(key)
    return value if isinstance(value, dict) else {}


def _read_condarc(path: Path) -> dict[str, Any]:
    # Imported here, because most machines have no .condarc.
    import yaml

    try:
        document = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's message is not shown: it quotes the line, which can contain a password.
        raise BadInputError(f"conda's settings in {path} are not valid YAML.") from error
    return document if isinstance(document, dict) else {}


def _list_config_files() -> list[Path]:
    """Return the paths where conda looks for settings. A later file overrides an earlier file."""
    folders = [
        "/etc/conda",
        "/var/lib/conda",
        os.environ.get("CONDA_ROOT"),
        os.environ.get("MAMBA_ROOT_PREFIX"),
        os.environ.get("CONDA_EXE", "").removesuffix("/bin/conda"),
        str(user_config_folder() / "conda"),
        str(Path.home() / ".conda"),
    ]
    files = []
    for folder in map(Path, filter(None, folders)):
        files += [folder / ".condarc", folder / "condarc", *sorted(folder.glob("condarc.d/*.y*ml"))]
    files += [Path.home() / ".condarc", Path.home() / ".mambarc"]
    if os.environ.get("CONDA_PREFIX"):
        files.append(Path(os.environ["CONDA_PREFIX"]) / ".condarc")
    for variable in ("CONDARC", "MAMBARC"):
        if os.environ.get(variable):
            files.append(Path(os.environ[variable]))
    return files
