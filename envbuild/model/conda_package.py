"""Define ``CondaPackage``, the entry of a conda package in a lock."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from envbuild.model.file_fields import Sha256, Size

_CONDA_FILE = r"^[a-z0-9_][a-z0-9._-]*-[A-Za-z0-9._+!]+-[A-Za-z0-9._+]+\.(conda|tar\.bz2)\Z"


class CondaPackage(Struct, frozen=True, forbid_unknown_fields=True):
    """A conda package that a lock pins by its file name and hash."""

    name: Annotated[str, Meta(pattern=r"^[a-z0-9_][a-z0-9._-]*\Z")]
    version: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._+!]+\Z")]
    subdir: Literal["linux-64", "linux-aarch64", "noarch", "osx-64", "osx-arm64"]
    file: Annotated[str, Meta(pattern=_CONDA_FILE, max_length=250)]
    sha256: Sha256
    size: Size
