"""Download the sdists of an index, and read their requirements without running their code."""

import threading
from collections import defaultdict
from typing import NamedTuple

from envbuild.indexes import source_archive
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.python_index import IndexFile
from envbuild.locking.sdists.source_description import describe_source
from envbuild.locking.sdists.source_package import SourcePackage
from envbuild.locking.solvers.catalog import PackageCatalog
from envbuild.locking.solvers.interface import ConflictError
from envbuild.projects.metadata.requirement_lists import parse_requirements
from envbuild.projects.metadata.source_files import read_archive_files
from envbuild.util.errors import BadInputError


class SdistRequirements(NamedTuple):
    """The Python versions and the packages that an sdist requires."""

    requires_python: str | None
    requirements: tuple[str, ...]


class SdistReader:
    """Downloads sdists and reads their metadata, once each. Several threads may share it."""

    def __init__(self, catalog: PackageCatalog) -> None:
        self._catalog = catalog
        self._sources_by_url: dict[str, SourcePackage] = {}
        self._mutexes: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def read_sdist(self, sdist: IndexFile) -> SourcePackage:
        """Download and describe an sdist. Raise ``ConflictError`` if it cannot be built."""
        with self._mutexes[sdist.url]:
            if sdist.url not in self._sources_by_url:
                self._sources_by_url[sdist.url] = self._download_and_describe(sdist)
        return self._sources_by_url[sdist.url]

    def read_requirements(
        self, name: str, sdist: IndexFile, *, ignore_wheels: bool = False
    ) -> SdistRequirements:
        """Return the Python versions and the packages that an sdist requires.

        If the same release has a Python 3 wheel for any platform, read the wheel's metadata
        instead, as uv does. The sdist then needs to be downloaded only if the solver chooses it.
        ``ignore_wheels`` prevents that. A wheel may pin the very release that it was compiled with.
        """
        wheels = self._catalog.wheels_of_release(name, sdist.version)
        wheel = next((wheel for wheel in wheels if _is_for_python_3(wheel)), None)
        if wheel is None or ignore_wheels:
            description = self.read_sdist(sdist).description
            return SdistRequirements(description.requires_python, description.requirements)
        metadata = self._catalog.read_metadata(wheel)
        requirements = list(metadata.requirements)
        source = self._sources_by_url.get(sdist.url)
        if source:
            # An extension also needs the framework that it is built against.
            for requirement in parse_requirements(source.description.requirements):
                if self._catalog.matrix.framework_named(requirement.name):
                    requirements.append(str(requirement))
        return SdistRequirements(metadata.requires_python, tuple(requirements))

    def uses_wheel_metadata(self, name: str, sdist: IndexFile) -> bool:
        """Return whether ``read_requirements`` may miss some requirements of this sdist.

        That can happen if the release has a wheel and the sdist has not been downloaded yet,
        because the requirements are then read only from the wheel.
        """
        if sdist.url in self._sources_by_url:
            return False
        return bool(self._catalog.wheels_of_release(name, sdist.version))

    def _download_and_describe(self, sdist: IndexFile) -> SourcePackage:
        hint = "Require another release of it, or build a wheel and give --find-links."
        http = self._catalog.index.http
        try:
            source_archive.check_source_size(sdist.size or 0, "it", hint)
            path = http.download(
                sdist.url, sdist.name, sdist.sha256, source_archive.MAX_SOURCE_SIZE
            )
            description = describe_source(read_archive_files(path), self._catalog.matrix)
        except BadInputError as error:
            reason = error.message.rstrip(".")
            message = f"{sdist.name} has no wheel, and cannot be built: {reason}."
            raise ConflictError(message, hint) from error
        return SourcePackage(
            description=description._replace(version=str(sdist.version)),
            origin="index",
            file=sdist.name,
            sha256=sha256_of(path),
            size=path.stat().st_size,
            date=sdist.uploaded,
        )


def _is_for_python_3(wheel: IndexFile) -> bool:
    # An interpreter tag is two letters and a version, such as "cp312" or "py3".
    return any(tag.interpreter[2:].startswith("3") for tag in wheel.tags)
