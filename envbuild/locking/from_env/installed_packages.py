"""Read the Python packages of an environment from their ``.dist-info`` and ``.egg-info``."""

import csv
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from packaging.tags import Tag, parse_tag
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from envbuild.indexes.urls import local_path
from envbuild.locking.from_env.installed_conda import CondaEnvironment, CondaRecord
from envbuild.locking.from_env.interpreter import ImportFolder, ImportRoute
from envbuild.projects.metadata.core_metadata import parse_core_metadata, parse_egg_requirements

_MAX_NAME_LENGTH = 152
_CODE_FILE = re.compile(r"\.(py|so(\.[0-9]+)*)$")
_WHEEL_TAG = re.compile(r"(?m)^Tag: *([\w.]+-[\w.]+-[\w.]+)\s*$")


class _ArchiveInfo(msgspec.Struct, frozen=True):
    hash: str = ""
    """The older form of ``hashes``: ``sha256=...``."""
    hashes: dict[str, str] = {}


class DirectUrl(msgspec.Struct, frozen=True):
    """The contents of ``direct_url.json`` (PEP 610).

    Installers write this file for every package that does not come from an index.
    """

    url: str = ""
    archive_info: _ArchiveInfo | None = None
    dir_info: dict[str, object] | None = None
    vcs_info: dict[str, object] | None = None

    @property
    def sha256(self) -> str | None:
        """The hash of the wheel or archive, if the installer recorded it."""
        info = self.archive_info or _ArchiveInfo()
        return info.hashes.get("sha256") or info.hash.partition("sha256=")[2] or None


class InstalledPackage(NamedTuple):
    """A Python package in the environment."""

    name: str
    version: Version | None
    """None if the version is not valid by PEP 440."""
    requires: tuple[str, ...]
    tags: frozenset[Tag]
    """The tags of the wheel that it was installed from."""
    metadata_path: Path
    route: ImportRoute
    direct_url: DirectUrl | None
    conda: CondaRecord | None
    """The conda package that installed it, if any."""

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name

    def has_modified_files(self) -> bool:
        """Return whether a code file is missing, or has a size other than ``RECORD`` lists."""
        # importlib.metadata's list of files cannot be used: it omits the missing ones.
        rows = csv.reader(_read_text(self.metadata_path / "RECORD").splitlines())
        with suppress(csv.Error):
            for row in rows:
                if len(row) != 3:
                    continue
                name, _, recorded_size = row
                # Scripts are outside the site folder, and installers rewrite their first line.
                if not recorded_size or not _CODE_FILE.search(name) or name.startswith(".."):
                    continue
                file = self.metadata_path.parent / name
                if not os.path.isfile(file) or str(os.path.getsize(file)) != recorded_size:
                    return True
        return False


def read_installed_packages(
    folders: Sequence[ImportFolder], conda: CondaEnvironment
) -> dict[str, InstalledPackage]:
    """Return the installed packages by name.

    If a package is installed more than once, use the copy that comes first on the import path.
    """
    packages: dict[str, InstalledPackage] = {}
    for folder in folders:
        for path in _list_metadata_paths(folder.path):
            package = _read_package(path, folder.route, conda)
            if package:
                packages.setdefault(package.name, package)
    # Debian's virtual environments have this record, but there is no such package.
    packages.pop("pkg-resources", None)
    return dict(sorted(packages.items()))


def find_routes_to_loose_code(
    folders: Sequence[ImportFolder], packages: Collection[InstalledPackage]
) -> set[ImportRoute]:
    """Say what adds folders to the import path that belong to no installed package.

    The result has ``"path"`` if ``PYTHONPATH`` adds such a folder, and ``"link"`` if a ``.pth``
    file does.
    """
    known_folders = [folder.path for folder in folders if folder.route not in ("path", "link")]
    for package in packages:
        if package.route == "link":
            known_folders.append(package.metadata_path.parent)
        if package.direct_url and package.direct_url.dir_info:
            known_folders.append(local_path(package.direct_url.url) or package.metadata_path)
    routes = set()
    for folder in folders:
        if not any(folder.path.is_relative_to(known) for known in known_folders):
            routes.add(folder.route)
    return routes


def _list_metadata_paths(folder: Path) -> list[Path]:
    """Return the ``.dist-info`` and ``.egg-info`` paths in a folder, newest first."""
    if folder.suffix == ".egg" and folder.is_file():
        return [folder]
    paths = []
    for pattern in ("*.dist-info", "*.egg-info", "EGG-INFO"):
        for path in folder.glob(pattern):
            # An interrupted upgrade leaves the old metadata behind, sometimes renamed with a "~".
            if os.path.exists(path) and not path.name.startswith("~"):
                paths.append(path)
    return sorted(paths, key=lambda path: (path.stat().st_mtime, path.name), reverse=True)


def _read_package(
    path: Path, route: ImportRoute, conda: CondaEnvironment
) -> InstalledPackage | None:
    text = _read_text(path / "METADATA") or _read_text(path / "PKG-INFO")
    if not text and path.suffix == ".egg-info":
        # distutils writes the metadata as a single file.
        text = _read_text(path)
    metadata = parse_core_metadata(text)
    # If the metadata cannot be read, as in a zipped egg, take the name and version from the path.
    name_in_path, _, rest = path.stem.partition("-")
    name = metadata.name or name_in_path
    version_text = metadata.version or rest.partition("-")[0]
    try:
        name = canonicalize_name(name.strip(), validate=True)
    except InvalidName:
        return None
    if len(name) > _MAX_NAME_LENGTH:
        return None
    version = None
    with suppress(InvalidVersion):
        version = Version(version_text)
    requires = metadata.requirements or parse_egg_requirements(_read_text(path / "requires.txt"))

    conda_record = None
    if route in ("site", "link"):
        folder_name = path.parent.name if path.name == "EGG-INFO" else path.name
        conda_record = conda.by_metadata_folder.get(folder_name)
    return InstalledPackage(
        name=name,
        version=version,
        requires=tuple(requires),
        tags=_read_wheel_tags(path),
        metadata_path=path,
        route=route,
        # A conda package's direct_url.json names a folder on the machine that built it.
        direct_url=None if conda_record else _read_direct_url(path, route),
        conda=conda_record,
    )


def _read_direct_url(path: Path, route: ImportRoute) -> DirectUrl | None:
    text = _read_text(path / "direct_url.json")
    if text:
        try:
            return msgspec.json.decode(text, type=DirectUrl)
        except msgspec.MsgspecError:
            # Even a damaged file shows that the package did not come from an index.
            return DirectUrl()
    # `setup.py develop` leaves an .egg-info in the source folder, with no version in its name.
    if route in ("path", "link") and path.suffix == ".egg-info" and "-" not in path.stem:
        return DirectUrl(dir_info={"editable": True})
    return None


def _read_wheel_tags(path: Path) -> frozenset[Tag]:
    tags: set[Tag] = set()
    try:
        for text in _WHEEL_TAG.findall(_read_text(path / "WHEEL")):
            tags |= parse_tag(text)
    except ValueError:
        return frozenset()
    return frozenset(tags)


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", "replace").replace("\0", "")
    except OSError:
        return ""
