"""An image as the tar file that ``docker load`` and ``podman load`` read."""

import tarfile
from pathlib import Path

from envbuild.engines.engine import Engine, Image

_LOCAL = "localhost/"


def save(engine: Engine, image: Image, path: Path) -> str | None:
    """Write the image under one name, and return it. An image with none goes without."""
    tag = _tag_of(image)
    engine.save(tag or image.id, path)
    if tag and tag.startswith(_LOCAL) and engine.name != "docker" and _LOCAL not in image.ref:
        _drop_prefix(path)
        return tag.removeprefix(_LOCAL)
    return tag


def _tag_of(image: Image) -> str | None:
    """In full, since Docker would take ``app`` for every tag of that repository."""
    prefixes = ("", _LOCAL, "docker.io/", "docker.io/library/")
    short = image.ref.removeprefix("docker.io/").removeprefix("library/")
    spellings = (
        f"{prefix}{name}{suffix}"
        for name in (image.ref, short)
        for prefix in prefixes
        for suffix in ("", ":latest")
    )
    return next((name for name in spellings if name in image.tags), min(image.tags, default=None))


def _drop_prefix(path: Path) -> None:
    """Podman files ``app`` as ``localhost/app``, under which a user of Docker would not find it.

    JSON may end in spaces, so the names are changed in place and no layer is copied.
    """
    with tarfile.open(path, "r:") as archive:
        listings = [
            member for member in archive if member.name in ("manifest.json", "repositories")
        ]
    with path.open("r+b") as file:
        for member in listings:
            file.seek(member.offset_data)
            content = file.read(member.size).replace(f'"{_LOCAL}'.encode(), b'"')
            file.seek(member.offset_data)
            file.write(content.ljust(member.size))
