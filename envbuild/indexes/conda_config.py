"""Where conda and mamba are set up to find conda-forge."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from envbuild.indexes.pip_config import config_folders
from envbuild.util.errors import BadInputError
from envbuild.util.textfile import read_text

CHANNEL = "conda-forge"


class CondaSettings(NamedTuple):
    channel: str | None
    ca_file: str | None
    proxies: dict[str, str]


def conda_settings() -> CondaSettings:
    found: dict[str, Any] = {}
    for path in filter(os.path.isfile, _files()):
        found |= {key: _merged(found.get(key), value) for key, value in _read(path).items()}
    for tool in ("CONDA", "MAMBA"):
        if alias := os.environ.get(f"{tool}_CHANNEL_ALIAS"):
            found["channel_alias"] = alias
        if channels := os.environ.get(f"{tool}_CHANNELS"):
            found["channels"] = channels.split(",")
    verify = os.environ.get("CONDA_SSL_VERIFY") or found.get("ssl_verify")
    servers = _mapping(found, "proxy_servers")
    channel = _channel(found)
    return CondaSettings(
        channel=channel and os.path.expandvars(channel),
        ca_file=os.path.expanduser(verify) if isinstance(verify, str) else None,
        proxies={
            f"{key}_proxy": str(servers[key]) for key in ("http", "https") if servers.get(key)
        },
    )


def _merged(earlier: object, later: object) -> object:
    """As conda does it: lists and mappings add up, with the later file first."""
    if isinstance(earlier, list) and isinstance(later, list):
        return later + earlier
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | later
    return later


def _channel(found: dict[str, Any]) -> str | None:
    for key in ("mirrored_channels", "custom_multichannels"):
        mirrors = _mapping(found, key).get(CHANNEL)
        if isinstance(mirrors, list) and mirrors and "://" in str(mirrors[0]):
            return str(mirrors[0]).rstrip("/")
    channels = found.get("channels")
    for channel in channels if isinstance(channels, list) else [channels]:
        if "://" in str(channel) and CHANNEL in str(channel).rstrip("/").rpartition("/")[2]:
            return str(channel).strip().rstrip("/")
    root = _mapping(found, "custom_channels").get(CHANNEL) or found.get("channel_alias")
    return f"{str(root).rstrip('/')}/{CHANNEL}" if root else None


def _mapping(found: dict[str, Any], key: str) -> dict[str, Any]:
    value = found.get(key)
    return value if isinstance(value, dict) else {}


def _read(path: Path) -> dict[str, Any]:
    import yaml

    try:
        document = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's message quotes the line, which can hold a password.
        raise BadInputError(f"conda's settings in {path} are not valid YAML.") from error
    return document if isinstance(document, dict) else {}


def _files() -> list[Path]:
    """In conda's order: a later file overrides an earlier one."""
    home, env = Path.home(), os.environ
    roots = [env.get("CONDA_ROOT"), env.get("MAMBA_ROOT_PREFIX")]
    roots.append(env.get("CONDA_EXE", "").removesuffix("/bin/conda"))
    folders = [
        "/etc/conda",
        "/var/lib/conda",
        *roots,
        config_folders()[1] / "conda",
        home / ".conda",
    ]
    files = []
    for folder in (Path(name) for name in folders if name):
        files += [folder / ".condarc", folder / "condarc", *sorted(folder.glob("condarc.d/*.y*ml"))]
    files += [home / ".condarc", home / ".mambarc"]
    if prefix := env.get("CONDA_PREFIX"):
        files.append(Path(prefix) / ".condarc")
    return files + [Path(env[name]) for name in ("CONDARC", "MAMBARC") if env.get(name)]
