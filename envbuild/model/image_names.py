"""Validate the names of container images."""

import re

from envbuild.util.errors import BadInputError, quoted
from envbuild.util.resources import data_path

IMAGE_NAME = r"^[A-Za-z0-9][A-Za-z0-9._:/@-]{0,400}\Z"

_REGISTRY = r"[A-Za-z0-9.-]+(?::[0-9]+)?"
_PATH_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_TAG = rf"(?:{_REGISTRY}/)?{_PATH_COMPONENT}(?:/{_PATH_COMPONENT})*(?::\w[\w.-]{{0,127}})?"
_MAX_TAG_LENGTH = 255


def default_base_image() -> str:
    """Return the Debian image that ``Dockerfile.base`` pins."""
    text = data_path("Dockerfile.base").read_text("utf-8")
    return str(re.findall(r"^ARG BASE=(\S+)", text, re.MULTILINE)[0])


def check_image_name(name: str) -> str:
    """Return an image name, or raise ``BadInputError`` if it is unsafe to put in a Dockerfile."""
    if not re.match(IMAGE_NAME, name):
        raise BadInputError(
            f"{quoted(name)} is not an image name.", "Write it like registry.example/team/app:1.2"
        )
    return name


def check_tag(name: str) -> str:
    """Return a new image's tag unchanged, or raise ``BadInputError`` if it is not a valid tag.

    The engine would reject an invalid tag too, but only after the build.
    """
    if len(name) > _MAX_TAG_LENGTH or not re.fullmatch(_TAG, name, re.ASCII):
        raise BadInputError(
            f"{quoted(name)} is not a valid tag.", "Write it in lower case, like team/app:1.2"
        )
    return name
