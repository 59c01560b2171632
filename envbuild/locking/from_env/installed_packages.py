"""An environment's Python packages, from their own records."""

import csv
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from email.parser import HeaderParser
from pathlib import Path
from typing import NamedTuple

import msgspec
from packaging.tags import Tag, parse_tag
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from envbuild.indexes.urls import local_path
from envbuild.locking.from_env.installed_conda import Conda, Record
from envbuild.locking.from_env.interpreter import Folder, Via
from envbuild.projects.metadata.distribution_metadata import egg_requirements

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,150}[A-Za-z0-9])?")
_CODE = re.compile(r"\.(py|so(\.[0-9]+)*)$")


class _Archive(msgspec.Struct, frozen=True):
    hash: str = ""
    hashes: dict[str, str] = {}


class Origin(msgspec.Struct, frozen=True):
    """``direct_url.json``, which a package has unless it came from an index."""

    url: str = ""
    archive_info: _Archive | None = None
    dir_info: dict[str, object] | None = None
    vcs_info: dict[str, object] | None = None

    @property
    def sha256(self) -> str | None:
        info = self.archive_info or _Archive()
        return info.hashes.get("sha256") or info.hash.partition("sha256=")[2] or None


class Installed(NamedTuple):
    name: str
    version: Version | None
    """None where it follows no rule."""
    requires: tuple[str, ...]
    tags: frozenset[Tag]
    path: Path
    via: Via
    origin: Origin | None
    conda: Record | None

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name

    def is_altered(self) -> bool:
        """Whether code that it installed is gone, or has another size."""
        with suppress(csv.Error):
            for row in csv.reader(_text(self.path / "RECORD").splitlines()):
                # An installer rewrites scripts, which lie outside the site folder.
                if len(row) == 3 and _CODE.search(row[0]) and not row[0].startswith(".."):
                    file = self.path.parent / row[0]
                    size = str(os.path.getsize(file)) if os.path.isfile(file) else None
                    if row[2] and row[2] != size:
                        return True
        return False


def installed_in(folders: Sequence[Folder], conda: Conda) -> dict[str, Installed]:
    """By name. The first on the import path is the one that counts."""
    found: dict[str, Installed] = {}
    for folder in folders:
        for path in _metadata_in(folder.path):
            if package := _read(path, folder.via, conda):
                found.setdefault(package.name, package)
    # Debian's virtual environments have this record, of no package.
    found.pop("pkg-resources", None)
    return dict(sorted(found.items()))


def unexplained(folders: Sequence[Folder], packages: Collection[Installed]) -> set[Via]:
    """The ways in which code that no package accounts for gets on the import path."""
    roots = [package.path.parent for package in packages if package.via == "link"]
    for package in packages:
        if package.origin and package.origin.dir_info:
            roots.append(local_path(package.origin.url) or package.path)
    sites = [folder.path for folder in folders if folder.via not in ("path", "link")]
    return {
        folder.via
        for folder in folders
        if not any(folder.path.is_relative_to(root) for root in (*roots, *sites))
    }


def _metadata_in(folder: Path) -> Iterator[Path]:
    found = [*folder.glob("*.dist-info"), *folder.glob("*.egg-info"), *folder.glob("EGG-INFO")]
    # An upgrade that was cut short leaves the old record too, at times renamed to start with ~.
    whole = (path for path in found if os.path.exists(path) and not path.name.startswith("~"))
    yield from sorted(whole, key=lambda path: (path.stat().st_mtime, path.name), reverse=True)
    if folder.suffix == ".egg" and folder.is_file():
        yield folder


def _read(path: Path, via: Via, conda: Conda) -> Installed | None:
    text = _text(path / "METADATA") or _text(path / "PKG-INFO")
    headers = HeaderParser().parsestr(text or (_text(path) if path.suffix == ".egg-info" else ""))
    stem, _, rest = path.stem.partition("-")
    name = str(headers.get("Name", stem)).strip()
    if not _NAME.fullmatch(name):
        return None
    release = None
    with suppress(InvalidVersion):
        release = Version(str(headers.get("Version", rest.partition("-")[0])))
    requires = headers.get_all("Requires-Dist") or egg_requirements(_text(path / "requires.txt"))
    egg = path.parent if path.name == "EGG-INFO" else path
    record = conda.owners.get(egg.name) if via in ("site", "link") else None
    origin = None if record else _origin(path, via)
    return Installed(
        canonicalize_name(name), release, (*requires,), _tags(path), path, via, origin, record
    )


def _origin(path: Path, via: Via) -> Origin | None:
    if text := _text(path / "direct_url.json"):
        try:
            return msgspec.json.decode(text, type=Origin)
        except msgspec.MsgspecError:
            return Origin()
    # `setup.py develop` leaves its record among the sources, with no version in its name.
    in_sources = via in ("path", "link") and path.suffix == ".egg-info" and "-" not in path.stem
    return Origin(dir_info={"editable": True}) if in_sources else None


def _tags(path: Path) -> frozenset[Tag]:
    lines = re.findall(r"(?m)^Tag: *([\w.]+-[\w.]+-[\w.]+)\s*$", _text(path / "WHEEL"))
    with suppress(ValueError):
        return frozenset(tag for line in lines for tag in parse_tag(line))
    return frozenset()


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", "replace").replace("\0", "")
    except OSError:
        return ""
