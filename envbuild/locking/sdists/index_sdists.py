"""The sdists of an index: which releases need theirs, and what each requires.

Nothing in an sdist is run. Its requirements are read from its files.
"""

import datetime
import threading
from collections import defaultdict

from packaging.version import Version

from envbuild.indexes import source_archive
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.python_index import File, Index
from envbuild.locking.sdists.build_requirements import describe, texts_in
from envbuild.locking.sdists.stub_wheels import Source
from envbuild.locking.solvers.query import ConflictError, Found, Query, tag_order
from envbuild.locking.solvers.resolvelib_solver import parsed
from envbuild.matrix.tables import GLOBAL
from envbuild.projects.metadata.distribution_metadata import metadata_of
from envbuild.util.errors import BadInputError


class Sdists:
    """Answers for one glibc and one ``--as-of`` day. Several threads may share it."""

    def __init__(self, index: Index, glibc_minor: int, as_of: datetime.date | None) -> None:
        self.index = index
        self._glibc_minor = glibc_minor
        self._as_of = as_of
        self._sources: dict[str, Source] = {}
        self._mutexes: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def without_wheel(self, name: str, query: Query) -> list[File]:
        """Return the sdist of each release that has no wheel for the query's Python."""
        if name in query.wheels_only:
            return []
        files = self.index.files(name)
        if self._as_of and name not in query.undated:
            files = [file for file in files if not file.uploaded or file.uploaded <= self._as_of]
        usable = tag_order(query.python, self._glibc_minor).keys()
        # A wheel that was yanked by itself does not stand in for its sdist.
        served = {(f.version, f.yanked) for f in files if not usable.isdisjoint(f.tags)}
        sdists: dict[Version, File] = {}
        for file in files:
            if not file.tags and served.isdisjoint(
                {(file.version, False), (file.version, file.yanked)}
            ):
                sdists.setdefault(file.version, file)
        return list(sdists.values())

    def file_of(self, name: str, found: Found) -> File | None:
        """Return the index's entry for a chosen file. A file that was named by URL has none."""
        return next((file for file in self.index.files(name) if file.name == found.file), None)

    def wheels_of(self, name: str, release: Version) -> list[File]:
        """Return a release's wheels, for any Python and platform."""
        return [file for file in self.index.files(name) if file.tags and file.version == release]

    def pythons_with_wheel(self, name: str, release: Version) -> list[str]:
        """Return the Python 3 series on which an image could install this release as a wheel."""
        offered = {tag for wheel in self.wheels_of(name, release) for tag in wheel.tags}
        return [
            python
            for python in GLOBAL.pythons
            if python != "2.7" and not offered.isdisjoint(tag_order(python, self._glibc_minor))
        ]

    def has_later_wheel(self, name: str, release: Version, python: str) -> bool:
        """Whether a later release of the package has a wheel for this Python."""
        usable = tag_order(python, self._glibc_minor).keys()
        later = (file for file in self.index.files(name) if file.version > release)
        return any(not usable.isdisjoint(file.tags) for file in later)

    def has_binary_wheels(self, name: str) -> bool:
        """Whether any release of the package has a wheel with compiled code for Linux."""
        return any("linux" in tag.platform for file in self.index.files(name) for tag in file.tags)

    def requirements_of(self, name: str, sdist: File) -> tuple[str | None, tuple[str, ...]]:
        """Return the Pythons and the packages that an sdist requires.

        As uv does, this reads a wheel of the same release where there is one, for any platform.
        That spares the download until the release is really built.
        """
        wheels = self.wheels_of(name, sdist.version)
        wheels = [wheel for wheel in wheels if any(t.interpreter[2:3] == "3" for t in wheel.tags)]
        if not wheels:
            description = self.source(sdist).description
            return description.python, description.requires
        metadata = metadata_of(wheels[0], self.index)
        requires = metadata.requires
        if source := self._sources.get(sdist.url):
            # An extension also needs the framework that it is built against.
            stated = parsed(source.description.requires)
            requires += tuple(str(item) for item in stated if GLOBAL.framework_named(item.name))
        return metadata.python, requires

    def may_require_more(self, name: str, sdist: File) -> bool:
        """Whether an sdist's requirements are so far known only from a wheel."""
        return sdist.url not in self._sources and bool(self.wheels_of(name, sdist.version))

    def source(self, sdist: File) -> Source:
        """Download an sdist, and read how it is built."""
        with self._mutexes[sdist.url]:
            if sdist.url not in self._sources:
                self._sources[sdist.url] = self._read(sdist)
        return self._sources[sdist.url]

    def _read(self, sdist: File) -> Source:
        hint = "Require another release of it, or build a wheel and give --find-links."
        try:
            source_archive.check_size(sdist.size or 0, "it", hint)
            path = self.index.web.download(
                sdist.url, sdist.name, sdist.sha256, source_archive.MAX_SIZE
            )
            description = describe(texts_in(path, None))
        except BadInputError as error:
            message = (
                f"{sdist.name} has no wheel, and cannot be built: {error.message.rstrip('.')}."
            )
            raise ConflictError(message, hint) from error
        description = description._replace(version=str(sdist.version))
        size = path.stat().st_size
        return Source(description, "index", sdist.name, sha256_of(path), size, day=sdist.uploaded)
