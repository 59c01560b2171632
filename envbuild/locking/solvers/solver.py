"""Choosing one file for every package: with uv, or for Python 2.7 with resolvelib."""

import datetime
from pathlib import PurePosixPath
from typing import NamedTuple

from envbuild.indexes.python_index import File, Index
from envbuild.indexes.settings import Sources
from envbuild.locking.dependency_overrides import with_extras
from envbuild.locking.sdists.index_sdists import Sdists
from envbuild.locking.sdists.stub_index import SdistIndex
from envbuild.locking.sdists.stub_wheels import UNKNOWN_VERSION, Source, kept_stub, write_empty_stub
from envbuild.locking.solvers.query import (
    ConflictError,
    Found,
    IndexUnreachableError,
    NoWheelError,
    Query,
)
from envbuild.locking.solvers.resolvelib_solver import (
    BUILDERS,
    Legacy,
    builds_sources,
    c_is_optional,
    found_of,
    parsed,
)
from envbuild.locking.solvers.uv_solver import Uv
from envbuild.matrix.versions import version
from envbuild.projects.metadata.distribution_metadata import metadata_of
from envbuild.util import home
from envbuild.util.errors import EnvbuildError, UnavailableError

# uv knows only some of the manylinux levels.
_GLIBC_MINORS = (17, 28, *range(31, 41))


class _Solution(NamedTuple):
    files: dict[str, Found]
    errors: list[Exception]
    """Why some of its sdists could not be read."""


class Solver:
    """Set up for these sources, for an image with this glibc, and for a day in the past."""

    def __init__(self, sources: Sources, glibc: str, as_of: datetime.date | None) -> None:
        minor = max(m for m in _GLIBC_MINORS if m <= max(version(glibc).minor, 17))
        self.sources = sources
        self.as_of = as_of
        self.index = Index(sources)
        self._uv = Uv(sources, minor, as_of)
        self.legacy = Legacy(self.index, minor, as_of)
        self.sdists = Sdists(self.index, minor, as_of)
        self._stood_for: dict[str, Source] = {}
        self._solutions: dict[str, _Solution] = {}

    def solve(self, query: Query, *, to_compare: bool = False) -> dict[str, Found]:
        """Return the releases that ``uv pip compile`` would choose, each as a wheel or an sdist.

        An sdist among them that cannot be read is an error, unless they are only ``to_compare``.
        """
        key = repr(query)
        solution = self._solutions.get(key)
        if solution is None:
            if query.python == "2.7":
                solution = _Solution(self.legacy.compile(query), [])
            else:
                solution = self._solve_with_uv(query)
            self._solutions[key] = solution
        if solution.errors and not to_compare:
            raise solution.errors[0]
        return dict(solution.files)

    def compile(self, query: Query, *, roughly: bool = False) -> dict[str, Found]:
        """Solve, and decide how each sdist is installed. One that gets a recipe becomes a stub.

        ``roughly`` is for callers that only ask whether there is a solution.
        """
        solved = self.solve(query)
        sdists = self.sdists_in(solved) if query.python != "2.7" else {}
        if not sdists:
            return solved
        for name, sdist in sdists.items():
            self._refuse_if_older_than_python(name, sdist, query.python)
        if roughly:
            return solved
        has_news = any(self.sdists.may_require_more(name, sdist) for name, sdist in sdists.items())
        sources = {name: self.sdists.source(sdist) for name, sdist in sdists.items()}
        if has_news:
            self._solutions.clear()
            return self.compile(query)
        is_plain = builds_sources(query.python) and all(
            self._is_plain(name, sdist, solved) for name, sdist in sdists.items()
        )
        if is_plain:
            pins = [f"{name}==={found.version}" for name, found in solved.items()]
            requirements = [*query.requirements, *BUILDERS]
            return self.solve(
                query._replace(requirements=requirements, constraints=query.constraints + pins)
            )
        return solved | {name: self.stand_in(name, source) for name, source in sources.items()}

    def wheels(self, query: Query) -> dict[str, Found]:
        """Solve with wheels alone."""
        found = (self.legacy if query.python == "2.7" else self._uv).compile(query)
        if source := next((file for file in found.values() if file.is_source), None):
            raise NoWheelError(f"{source.file} has no wheel.")
        return found

    def sdists_in(self, solved: dict[str, Found]) -> dict[str, File]:
        """Return the index's entry for each sdist of a solution."""
        entries = {
            n: self.sdists.file_of(n, found) for n, found in solved.items() if found.is_source
        }
        return {name: entry for name, entry in entries.items() if entry}

    def stand_in(self, name: str, source: Source) -> Found:
        """The stub that is solved with in a source's place."""
        release = source.description.version or UNKNOWN_VERSION
        path = kept_stub(name, release, source)
        self._stood_for[path.parent.name] = source
        return Found(release, path.name, path.as_uri(), None, None)

    def source_of(self, url: str) -> Source | None:
        """The source behind a stub's URL."""
        return self._stood_for.get(PurePosixPath(url).parent.name)

    def complete(self, query: Query, solved: dict[str, Found]) -> dict[str, Found]:
        """A solution with the extras of overridden packages. It reads every wheel's metadata."""
        while (fuller := with_extras(query, solved, self.index)) != query:
            query, solved = fuller, self.compile(fuller)
        return solved

    def requires_excluded(self, query: Query, solved: dict[str, Found]) -> bool:
        """Whether any package of a solution may require one that the query leaves out.

        Asking uv is much quicker than reading the metadata of every wheel.
        """
        if not query.excluded or query.python == "2.7":
            return bool(query.excluded)
        with home.scratch() as folder:
            empty = [
                f"{name} @ {write_empty_stub(folder, name).as_uri()}" for name in query.excluded
            ]
            pins = [f"{name}==={found.version}" for name, found in solved.items()]
            with_stubs = query._replace(
                constraints=query.constraints + pins,
                excluded=(),
                overrides=(*query.overrides, *empty),
            )
            try:
                return not self.solve(with_stubs).keys().isdisjoint(query.excluded)
            except ConflictError:
                return True

    def from_vendor(self, query: Query) -> dict[str, Found]:
        """The files that a query pins to the vendor's index, which only uv knows."""
        local = f"+{query.variant}"
        pins = [text for text in query.requirements + query.constraints if text.endswith(local)]
        asked = Query(pins, [], query.python, query.variant)
        return self._uv.compile(asked, alone=True) if pins else {}

    def _solve_with_uv(self, query: Query) -> _Solution:
        with SdistIndex(self.sdists, query) as server:
            try:
                solved = self._uv.compile(query, sdist_index=server.url)
            except IndexUnreachableError:
                raise
            except EnvbuildError:
                _raise_page_error(server)
                raise
        # Without an index's page, the answer may be an old release or another index's package.
        _raise_page_error(server)
        errors = []
        for name, found in solved.items():
            if sdist := server.sdist_of(found):
                solved[name] = found_of(sdist)
                if error := server.metadata_errors.get(found.file):
                    errors.append(error)
        return _Solution(solved, errors)

    def _refuse_if_older_than_python(self, name: str, sdist: File, python: str) -> None:
        """Compiled code seldom builds on a Python that only a later release was ported to."""
        pythons = self.sdists.pythons_with_wheel(name, sdist.version)
        if not pythons or version(pythons[-1]) > version(python) or c_is_optional(name):
            return
        is_ported_later = self.sdists.has_later_wheel(name, sdist.version, python)
        if is_ported_later and self.sdists.source(sdist).description.compiled:
            raise NoWheelError(
                f"The requirements cannot be met: {name} {sdist.version} has wheels up to Python "
                f"{pythons[-1]}, but none for Python {python}.",
                "Choose another Python or a later release. To compile it anyway, give its URL.",
            )

    def _is_plain(self, name: str, sdist: File, solved: dict[str, Found]) -> bool:
        """Whether an old stack's own pip and setuptools can install an sdist, with no recipe."""
        description = self.sdists.source(sdist).description
        tools = {item.name for item in parsed(description.build_requires)}
        return (
            metadata_of(sdist, self.index).usable
            and (c_is_optional(name) or not description.compiled)
            and tools <= {*BUILDERS, *solved}
        )


def _raise_page_error(server: SdistIndex) -> None:
    for error in server.page_errors:
        if isinstance(error, UnavailableError):
            raise IndexUnreachableError(error.message, error.hint) from error
        raise error
