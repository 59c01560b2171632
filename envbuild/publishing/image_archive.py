"""Save an image as the tar archive that ``docker load`` and ``podman load`` read."""

import tarfile
from pathlib import Path

from envbuild.engines.engine import Engine
from envbuild.engines.images import Image

_LOCAL_PREFIX = "localhost/"
_FILES_WITH_NAMES = ("manifest.json", "repositories")


def save_image_archive(engine: Engine, image: Image, path: Path) -> str | None:
    """Save an image as a tar archive. Return the tag stored in it, or None if there is no tag."""
    tag = _find_full_tag(image)
    engine.save(tag or image.id, path)
    # Podman stores `app` as `localhost/app`, where someone who loads it in Docker would not look.
    may_have_added_prefix = engine.name != "docker" and _LOCAL_PREFIX not in image.ref
    if tag and tag.startswith(_LOCAL_PREFIX) and may_have_added_prefix:
        _remove_local_prefix(path)
        return tag.removeprefix(_LOCAL_PREFIX)
    return tag


def _find_full_tag(image: Image) -> str | None:
    """Expand the name that the user typed to a full tag, such as ``app`` to ``app:latest``.

    If no tag matches, return another of the image's tags, or None. The full tag is needed because
    ``docker save app`` saves every tag of that repository.
    """
    short_name = image.ref.removeprefix("docker.io/").removeprefix("library/")
    for name in (image.ref, short_name):
        for prefix in ("", _LOCAL_PREFIX, "docker.io/", "docker.io/library/"):
            for tag in (f"{prefix}{name}", f"{prefix}{name}:latest"):
                if tag in image.tags:
                    return tag
    return min(image.tags, default=None)


def _remove_local_prefix(path: Path) -> None:
    """Remove ``localhost/`` from the image's name in an archive.

    The JSON files that hold the name are edited in place, and padded with spaces to their old size.
    That avoids rewriting the whole archive with its large layers.
    """
    with tarfile.open(path, "r:") as archive:
        members = [member for member in archive if member.name in _FILES_WITH_NAMES]
    with path.open("r+b") as file:
        for member in members:
            file.seek(member.offset_data)
            content = file.read(member.size).replace(f'"{_LOCAL_PREFIX}'.encode(), b'"')
            file.seek(member.offset_data)
            file.write(content.ljust(member.size))
