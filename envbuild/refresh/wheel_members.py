"""Reading the few members of a wheel that describe it."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from email.parser import HeaderParser
from fnmatch import fnmatchcase

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.indexes.python_index import PackageIndexes
from envbuild.nvidia import fatbin
from envbuild.refresh.new_releases import Release

_MAX_TEXT = 2**22
_LINUX = {
    "os_name": "posix",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
}


class NoRowError(Exception):
    """No true row can be written for a release. The message completes "... is left out: "."""


class Wheel:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def text(self, pattern: str) -> str:
        """The member that matches a glob, or nothing."""
        if not (name := self._member(pattern)):
            return ""
        with self._archive.open(name) as member:
            return member.read(_MAX_TEXT).decode("utf-8", "replace")

    def requires(self, *extras: str) -> dict[str, Requirement]:
        """What it needs on Linux with these extras, by normalised name."""
        headers = HeaderParser().parsestr(self.text("*.dist-info/METADATA"))
        settings = [_LINUX | {"extra": extra} for extra in ("", *extras)]
        try:
            return {
                canonicalize_name(item.name): item
                for item in map(Requirement, headers.get_all("Requires-Dist", []))
                if not item.marker or any(map(item.marker.evaluate, settings))
            }
        except ValueError as error:
            raise NoRowError("its METADATA has a requirement that cannot be read") from error

    def kernels(self, pattern: str) -> list[str]:
        """The targets of the first device code in a library, if that is near its start."""
        if not (name := self._member(pattern)):
            return []
        with self._archive.open(name) as member:
            return fatbin.first_targets(member)

    def _member(self, pattern: str) -> str | None:
        # Vendored packages bring a METADATA of their own, deeper down.
        names = (n for n in self._archive.namelist() if n.count("/") == pattern.count("/"))
        return next((name for name in names if fnmatchcase(name, pattern)), None)


class Wheels:
    """Opens one wheel of a release, and keeps the sizes of those that it opened."""

    def __init__(self, index: PackageIndexes) -> None:
        self.index = index
        self.sizes: dict[str, int] = {}

    @contextmanager
    def open(self, release: Release) -> Iterator[Wheel]:
        file = release.files[0]
        with self.index.wheel(file) as archive:
            self.sizes[file.name] = file.size or sum(m.compress_size for m in archive.infolist())
            yield Wheel(archive)
