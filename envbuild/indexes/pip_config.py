"""pip's settings, from its files and its ``PIP_*`` variables."""

import configparser
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from envbuild.util.errors import BadInputError
from envbuild.util.textfile import read_text


@dataclass
class IndexSettings:
    """What pip or uv is set up to use."""

    index_url: str | None = None
    extra_index_urls: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    no_index: bool = False
    first_index: bool = False
    ca_file: str | None = None
    proxy: str | None = None


def pip_settings() -> IndexSettings:
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in filter(os.path.isfile, _files()):
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(read_text(path))
        except configparser.Error as error:
            # The parser's message quotes the line, which can hold a password.
            raise BadInputError(f"pip's settings in {path} are not valid INI.") from error
        for name, values in sections.items():
            if parser.has_section(name):
                values.update((_key(key), value) for key, value in parser.items(name))
    found = sections["global"] | sections["install"]
    found |= {_key(k[4:]): v for k, v in os.environ.items() if k.startswith("PIP_") and v}
    return IndexSettings(
        index_url=found.get("index-url"),
        extra_index_urls=found.get("extra-index-url", "").split(),
        find_links=found.get("find-links", "").split(),
        trusted_hosts=found.get("trusted-host", "").split(),
        no_index=found.get("no-index", "").lower() in ("1", "true", "yes", "on"),
        ca_file=os.path.expanduser(found.get("cert", "")),
        proxy=found.get("proxy"),
    )


def _key(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--")


def config_folders() -> tuple[list[Path], Path]:
    """The XDG folders for the system's settings, and the one for the user's."""
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return [Path(folder) for folder in system], Path(user)


def _files() -> list[Path]:
    """In pip's order: a later file overrides an earlier one."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    system, user = config_folders()
    mac = Path("Library/Application Support/pip/pip.conf")
    files = [*(folder / "pip/pip.conf" for folder in system), Path("/etc/pip.conf"), "/" / mac]
    if not (chosen and os.path.exists(chosen)):
        files += [Path.home() / ".pip/pip.conf", Path.home() / mac, user / "pip/pip.conf"]
    files.append(Path(os.environ.get("VIRTUAL_ENV") or sys.prefix) / "pip.conf")
    return [*files, Path(chosen)] if chosen else files
