"""The releases on an index that an image could install, and which of them are new."""

import datetime
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from packaging.tags import Tag
from packaging.version import Version

from envbuild.indexes.python_index import IndexFile, PackageIndexes
from envbuild.matrix.tables import recent
from envbuild.matrix.versions import version


class Release(NamedTuple):
    package: str
    version: Version
    files: tuple[IndexFile, ...]
    """Its wheels for x86-64 Linux."""

    @property
    def uploaded(self) -> datetime.date | None:
        return min((file.uploaded for file in self.files if file.uploaded), default=None)

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


def usable(tag: Tag) -> bool:
    """Whether an image's Python, which is a CPython with the GIL, can take a wheel."""
    linux = tag.platform.startswith(("manylinux", "linux")) and tag.platform.endswith("_x86_64")
    cpython = tag.interpreter.startswith(("cp3", "py3")) and not tag.abi.endswith("t")
    return cpython and (linux or tag.platform == "any")


def releases(index: PackageIndexes, package: str) -> list[Release]:
    """Oldest first, without pre-releases, yanked files and local builds such as ``+cpu``."""
    found = defaultdict(list)
    for file in sorted(index.files(package), key=lambda file: file.name):
        final = not (file.version.is_prerelease or file.version.local or file.version.epoch)
        if final and not file.yanked and any(map(usable, file.tags)):
            found[file.version].append(file)
    return [Release(package, number, tuple(found[number])) for number in sorted(found)]


def fresh(offered: Sequence[Release], known: Mapping[str, datetime.date]) -> list[Release]:
    """Those that came after the known ones, by number or, like a mend of an old series, by date.

    Older gaps stay, since the matrix leaves some old releases out on purpose.
    """
    numbers, floor, last_day = set(map(version, known)), recent(known), max(known.values())
    return [
        release
        for release in offered
        if release.version not in numbers
        and (release.version > floor or (release.uploaded or datetime.date.min) >= last_day)
    ]


def maintained(
    rows: Iterable[tuple[str, str, datetime.date | None]],
) -> dict[str, dict[str, datetime.date]]:
    """The dated releases of each line that had one within a year of the newest of all."""
    lines: dict[str, dict[str, datetime.date]] = defaultdict(dict)
    for line, number, day in rows:
        if day:
            lines[line][number] = day
    last = {line: max(known.values()) for line, known in lines.items()}
    return {line: lines[line] for line in lines if (max(last.values()) - last[line]).days <= 365}
