"""The Debian packages in an image, which no lock pins."""

from email.parser import HeaderParser
from typing import NamedTuple

from envbuild.engines.engine import Engine, Image


class SystemPackage(NamedTuple):
    name: str
    version: str
    architecture: str


def system_packages(engine: Engine, image: Image) -> list[SystemPackage]:
    """From dpkg's own record, without running anything. An image with no dpkg has none."""
    status = (engine.read_file(image.id, "/var/lib/dpkg/status") or b"").decode(errors="replace")
    entries = map(HeaderParser().parsestr, status.split("\n\n"))
    return sorted(
        SystemPackage(entry["Package"], entry["Version"], entry["Architecture"] or "")
        for entry in entries
        if entry["Package"] and entry["Version"] and (entry["Status"] or "").endswith(" installed")
    )
