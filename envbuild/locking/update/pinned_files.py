"""A lock's own files: where the sources have them, and what they need of one another."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from envbuild.indexes import urls
from envbuild.indexes.python_index import File, Index
from envbuild.locking.solvers.query import Query
from envbuild.locking.solvers.resolvelib_solver import allows, direct_file, needs
from envbuild.locking.solvers.solver import Solver
from envbuild.model.lock import Lock, Wheel
from envbuild.projects.metadata.distribution_metadata import metadata_of
from envbuild.util.errors import BadInputError

Edge = tuple[str | None, Requirement]
"""A requirement, and the package that has it. The lock's own have none."""
Flaw = tuple[str | None, str, str]
"""An edge that a lock does not satisfy."""


@dataclass(frozen=True)
class Graph:
    """Files by package. One with no URL is in no source, so what it needs is unknown."""

    files: Mapping[str, File]
    python: str
    index: Index

    def edges(self, roots: Iterable[Requirement]) -> Iterator[Edge]:
        waiting: list[Edge] = [(None, item) for item in roots]
        seen = set()
        while waiting:
            yield (edge := waiting.pop())
            item = edge[1]
            file, key = self.files.get(item.name), (item.name, frozenset(item.extras))
            if file and file.url and key not in seen:
                seen.add(key)
                needed = needs(file, item.extras, self.python, self.index)
                waiting += [(item.name, each) for each in needed]

    def reached(self, roots: Iterable[Requirement]) -> set[str]:
        return {item.name for _, item in self.edges(roots)} & self.files.keys()

    def flaws(self, roots: Iterable[Requirement]) -> set[Flaw]:
        return {flaw(edge) for edge in self.edges(roots) if not self.meets(edge[1])}

    def meets(self, item: Requirement) -> bool:
        return item.name in self.files and allows(item, self.files[item.name])

    def tops(self, names: Iterable[str]) -> list[str]:
        """The fewest of these packages from which all of them are reached."""
        below = {name: self.reached([Requirement(name)]) for name in names}
        found: list[str] = []
        covered: set[str] = set()
        for name in sorted(below, key=lambda name: (-len(below[name]), name)):
            if name not in covered:
                found.append(name)
                covered |= below[name]
        return sorted(found)


def flaw(edge: Edge) -> Flaw:
    return edge[0], edge[1].name, str(edge[1].specifier)


def graph_of(lock: Lock, solver: Solver) -> Graph:
    """Look the lock's files up. A URL in it is never followed, since it may be a stranger's."""
    index, variant = solver.index, lock.vendor_variant
    pins = [f"{wheel.name}==={wheel.version}" for wheel in lock.wheels if not wheel.url]
    theirs = {}
    if variant and index.sources.vendor_allowed:
        theirs = solver.from_vendor(Query(pins, [], lock.stack.python, variant))
    known = [*index.sources.wheel_urls, *(found.url for found in theirs.values())]

    def located(wheel: Wheel) -> File:
        if wheel.recipe:
            return unlisted(wheel)
        named = [direct_file(url) for url in known if urls.file_name(url) == wheel.file]
        listed = (f for f in named or index.files(wheel.name) if f.name == wheel.file)
        file = next((f for f in listed if f.sha256 in (None, wheel.sha256)), None)
        if file:
            metadata_of(file, index)
        return file or unlisted(wheel)

    return Graph(by_name(located, lock.distributions), lock.stack.python, index)


def by_name(function: Callable[[Wheel], File], wheels: Iterable[Wheel]) -> dict[str, File]:
    with ThreadPoolExecutor(12) as pool:
        return dict(pool.map(lambda wheel: (wheel.name, function(wheel)), wheels))


def unlisted(wheel: Wheel) -> File:
    """A locked file, as far as the lock describes it."""
    try:
        tags = frozenset() if wheel.is_source else parse_wheel_filename(wheel.file)[3]
        return File(wheel.file, "", Version(wheel.version), tags)
    except ValueError as error:
        raise BadInputError(f"The lock's entry for {wheel.name} is not valid: {error}.") from error
