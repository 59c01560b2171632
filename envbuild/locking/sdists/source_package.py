"""A package that is built from source: an sdist, an archive, a git commit or a local folder."""

import datetime
from typing import NamedTuple

from envbuild.locking.sdists.source_description import SourceDescription
from envbuild.matrix.versions import UNKNOWN_VERSION
from envbuild.model.lock import SourceOrigin

"""The version to lock for a package whose version is known only after it is built."""


class SourcePackage(NamedTuple):
    """An archive in the cache from which a package is built."""

    description: SourceDescription
    origin: SourceOrigin
    file: str
    sha256: str
    size: int
    url: str | None = None
    """The public URL of the archive or git commit. None for an sdist from an index."""
    subdirectory: str | None = None
    editable: bool = False
    mounted_path: str | None = None
    """For an editable package, its path relative to the folder that ``envbuild run`` mounts."""
    date: datetime.date | None = None
    """The date of the upload or the commit."""

    @property
    def version(self) -> str:
        """The package's version, or ``UNKNOWN_VERSION`` if it is known only after a build."""
        return self.description.version or UNKNOWN_VERSION
