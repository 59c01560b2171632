"""Define ``CondaPackage``, the entry of a conda package in a lock."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from envbuild.model.file_fields import Sha256, Size
from envbuild.model.stack import PackageName

CONDA_FORGE = "conda-forge"
CHANNEL_NAME = r"^[A-Za-z0-9_][A-Za-z0-9._-]{0,99}(/[A-Za-z0-9_][A-Za-z0-9._-]{0,99}){0,4}\Z"
"""A channel's name, such as ``bioconda`` or ``nvidia/label/cuda-12.1.0``."""
CondaLayer = Literal["python", "cuda", "framework", "packages"]

_CONDA_FILE = r"^[a-z0-9_][a-z0-9._-]*-[A-Za-z0-9._+!]+-[A-Za-z0-9._+]+\.(conda|tar\.bz2)\Z"
_Version = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._+!]+\Z")]


class CondaPackage(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A conda package that a lock pins by its file name and hash."""

    name: Annotated[str, Meta(pattern=r"^[a-z0-9_][a-z0-9._-]*\Z")]
    version: _Version
    subdir: Literal["linux-64", "linux-aarch64", "noarch", "osx-64", "osx-arm64"]
    file: Annotated[str, Meta(pattern=_CONDA_FILE, max_length=250)]
    sha256: Sha256
    size: Size
    channel: Annotated[str, Meta(pattern=CHANNEL_NAME)] = CONDA_FORGE
    """The name of its channel. The settings of the machine that builds give the channel's URL."""
    layer: CondaLayer = "python"
    """Why the package is in the image.

    ``python``: it is the interpreter, or the interpreter needs it. ``cuda``: it is one of NVIDIA's
    libraries. ``framework``: it is a framework, or a framework needs it. ``packages``: the rest.
    """
    requested: bool = False
    """Whether the user named this package."""
    provides: dict[PackageName, _Version] = field(default_factory=dict)
    """The Python distributions that it installs, with their versions: ``{"torch": "2.7.1"}``.

    A lock has no wheel of these.
    """

    @property
    def build(self) -> str:
        """The build string, such as ``cuda126_mkl_py312h30b5a27_300``."""
        return self.file.removesuffix(".conda").removesuffix(".tar.bz2").rpartition("-")[2]
