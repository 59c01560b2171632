"""Read pip's settings, from its configuration files and its ``PIP_*`` variables."""

import configparser
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from envbuild.util.errors import BadInputError
from envbuild.util.textfile import read_text


@dataclass
class InstallerSettings:
    """The indexes and network settings that pip or uv is configured with."""

    index_url: str | None = None
    extra_index_urls: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    no_index: bool = False
    first_index: bool = False
    """Whether a package comes from the first index that has it, which is uv's default."""
    ca_file: str | None = None
    proxy: str | None = None


def read_pip_settings() -> InstallerSettings:
    """Return the settings that ``pip install`` would use on this machine."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in filter(os.path.isfile, _list_config_files()):
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(read_text(path))
        except configparser.Error as error:
            # The parser's message is not shown: it quotes the line, which can contain a password.
            raise BadInputError(f"pip's settings in {path} are not valid INI.") from error
        for section, values in sections.items():
            if parser.has_section(section):
                for key, value in parser.items(section):
                    values[_normalize_key(key)] = value
    config = sections["global"] | sections["install"]
    for variable, value in os.environ.items():
        if variable.startswith("PIP_") and value:
            config[_normalize_key(variable.removeprefix("PIP_"))] = value
    return InstallerSettings(
        index_url=config.get("index-url"),
        extra_index_urls=config.get("extra-index-url", "").split(),
        find_links=config.get("find-links", "").split(),
        trusted_hosts=config.get("trusted-host", "").split(),
        no_index=config.get("no-index", "").lower() in ("1", "true", "yes", "on"),
        ca_file=os.path.expanduser(config.get("cert", "")),
        proxy=config.get("proxy"),
    )


def system_config_folders() -> list[Path]:
    """Return the system-wide configuration folders: ``XDG_CONFIG_DIRS``, or else ``/etc/xdg``."""
    folders = os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg"
    return [Path(folder) for folder in folders.split(os.pathsep)]


def user_config_folder() -> Path:
    """Return the user's configuration folder: ``XDG_CONFIG_HOME``, or else ``~/.config``."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _normalize_key(key: str) -> str:
    return key.lower().replace("_", "-").removeprefix("--")


def _list_config_files() -> list[Path]:
    """Return the paths where pip looks for settings. A later file overrides an earlier file."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    macos_file = Path("Library/Application Support/pip/pip.conf")
    files = [folder / "pip/pip.conf" for folder in system_config_folders()]
    files += [Path("/etc/pip.conf"), "/" / macos_file]
    # pip skips the user's files if PIP_CONFIG_FILE names one that exists.
    if not (chosen and os.path.exists(chosen)):
        files += [Path.home() / ".pip/pip.conf", Path.home() / macos_file]
        files.append(user_config_folder() / "pip/pip.conf")
    files.append(Path(os.environ.get("VIRTUAL_ENV") or sys.prefix) / "pip.conf")
    if chosen:
        files.append(Path(chosen))
    return files
