"""Validate the names of container images."""

import re

from envbuild.util.errors import BadInputError, quoted

IMAGE_NAME = r"^[A-Za-z0-9][A-Za-z0-9._:/@-]{0,400}\Z"

_REGISTRY = r"[A-Za-z0-9.-]+(?::[0-9]+)?"
_PATH_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_TAG = rf"(?:{_REGISTRY}/)?{_PATH_COMPONENT}(?:/{_PATH_COMPONENT})*(?::\w[\w.-]{{0,127}})?"
_MAX_TAG_LENGTH = 255


def check_image_name(name: str) -> str:
    """Return the name of an existing image, or raise if it is unsafe to put in a Dockerfile."""
    if not re.match(IMAGE_NAME, name):
        raise BadInputError(
            f"{quoted(name)} is not an image name.", "Write it like registry.example/team/app:1.2"
        )
    return name


def check_tag(name: str) -> str:
    """Return the tag for a new image, or raise if the engine would reject it after the build."""
    if len(name) > _MAX_TAG_LENGTH or not re.fullmatch(_TAG, name, re.ASCII):
        raise BadInputError(
            f"{quoted(name)} is not a valid tag.", "Write it in lower case, like team/app:1.2"
        )
    return name
