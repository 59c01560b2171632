"""Listing the Debian packages in an image, and collecting the locked ones that it lacks."""

from email.parser import HeaderParser
from pathlib import Path
from typing import NamedTuple

from envbuild.engines.engine import Engine
from envbuild.engines.images import Image
from envbuild.image.debian_stages import context_folder_of
from envbuild.indexes.debian.downloads import download_debian_files
from envbuild.indexes.debian.mirrors import NoMirrorError
from envbuild.indexes.settings import Sources
from envbuild.model.lock import Lock
from envbuild.util.progress import Progress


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


def collect_debian_files(
    lock: Lock, engine: Engine, base: Image, sources: Sources, progress: Progress
) -> dict[str, Path]:
    """Return the locked packages that a base image lacks, as ``{path in context: local path}``.

    A build can download them itself. They are downloaded here so that the cache still has them
    after the mirror has dropped them.
    """
    if not lock.debian_files:
        return {}
    installed = {(package.name, package.version) for package in list_debian_packages(engine, base)}
    needed = [each for each in lock.debian_files if (each.name, each.version) not in installed]
    try:
        paths = download_debian_files(needed, sources, progress)
    except NoMirrorError:
        # The build then uses the base image's own apt sources.
        return {}
    return {f"{context_folder_of(each)}/{each.file}": path for each, path in paths.items()}
