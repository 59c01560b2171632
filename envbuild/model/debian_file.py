"""Define ``DebianFile``, the entry of a Debian package in a lock."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from envbuild.model.file_fields import Sha256, Size

DebianLayer = Literal["base", "compiler", "requested"]
_POOL_FOLDER = r"^pool(/[a-z0-9][a-z0-9+.-]{0,100}){1,6}\Z"


class DebianFile(Struct, frozen=True, forbid_unknown_fields=True):
    """A Debian package that a lock pins by its version and hash."""

    name: Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9+.-]{1,100}\Z")]
    version: Annotated[str, Meta(pattern=r"^[0-9][A-Za-z0-9.+:~-]{0,100}\Z")]
    file: Annotated[str, Meta(pattern=r"^[a-z0-9][A-Za-z0-9._+~-]{0,240}\.deb\Z")]
    sha256: Sha256
    size: Size
    layer: DebianLayer
    """Why the image has it: as a part of Debian's base system, for g++, or for ``--apt``."""
    folder: Annotated[str, Meta(pattern=_POOL_FOLDER)]
    """The file's folder on any Debian mirror, such as ``pool/main/t/tree``."""
    snapshot: Annotated[str, Meta(pattern=r"^[0-9]{8}T[0-9]{6}Z\Z")]
    """The date of a package index that listed the file, as a snapshot archive's URLs write it."""

    @property
    def is_security_update(self) -> bool:
        """Whether the file is in Debian's security archive, and not in the main one."""
        return self.folder.startswith("pool/updates/")
