"""Listing the Debian packages in an image, whose versions the lock does not pin."""

from email.parser import HeaderParser
from typing import NamedTuple

from envbuild.engines.engine import Engine
from envbuild.engines.images import Image


class DebianPackage(NamedTuple):
    """A package that dpkg has installed."""

    name: str
    version: str
    architecture: str


def list_debian_packages(engine: Engine, image: Image) -> list[DebianPackage]:
    """Read an image's packages from dpkg's status file. An image without dpkg has none."""
    status_file = engine.read_file(image.id, "/var/lib/dpkg/status") or b""
    packages = []
    for paragraph in status_file.decode(errors="replace").split("\n\n"):
        fields = HeaderParser().parsestr(paragraph)
        is_installed = fields.get("Status", "").endswith(" installed")
        if is_installed and fields["Package"] and fields["Version"]:
            architecture = fields.get("Architecture", "")
            packages.append(DebianPackage(fields["Package"], fields["Version"], architecture))
    return sorted(packages)
