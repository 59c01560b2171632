"""Solving with a lock's files held still.

uv would take them as preferences, but it mends every inconsistency that it meets, and one may be
the very bug. It also needs every file to be in a source, and cannot do Python 2.7.
"""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import resolvelib
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuild.indexes.python_index import File
from envbuild.locking.solvers.query import ConflictError, Query, tag_order
from envbuild.locking.solvers.resolvelib_solver import (
    Key,
    Legacy,
    Pick,
    Provider,
    allows,
    conflict,
    parsed,
)
from envbuild.locking.update.pinned_files import Edge, Flaw, Graph, flaw


class StuckError(ConflictError):
    """A conflict, and the packages that have a part in it."""

    def __init__(self, error: ConflictError, names: Collection[str]) -> None:
        super().__init__(error.message, error.hint)
        self.names = names


@dataclass(frozen=True)
class Hold:
    graph: Graph
    flaws: Collection[Flaw]
    named: Collection[str]
    """The packages that the user changes."""
    upward: bool
    """Which way the changes go. What must follow them tries that way first."""

    def eased(self, edges: Iterable[Edge]) -> Iterator[Requirement]:
        """The requirements, less what they asked in vain of the lock."""
        for edge in edges:
            item = copy.copy(edge[1])
            # A wheel may be a stranger's, and must not send this machine anywhere.
            item.url = None
            if flaw(edge) in self.flaws and item.name in self.graph.files:
                item.specifier = SpecifierSet()
            elif flaw(edge) in self.flaws and item.name not in self.named:
                continue
            yield item


def solve(query: Query, hold: Hold, direct: Mapping[str, File], legacy: Legacy) -> dict[str, File]:
    """Start with every file frozen, and thaw only those that a conflict points at."""
    provider = _Holding(legacy, query, hold, direct)
    while True:
        try:
            return provider.solve()
        except resolvelib.ResolutionImpossible as error:
            required = {item.name for item, _ in error.causes}
            parents = {parent.key[0] for _, parent in error.causes if parent}
            frozen = provider.frozen
            if not frozen:
                limits = [(i, None) for i in parsed(query.constraints) if i.name in required]
                # A bare name only says that the package is in the lock.
                telling = [c for c in (*error.causes, *limits) if c[0].specifier or c[1]]
                found = conflict(telling or error.causes, query.python, None)
                raise StuckError(found, required | parents) from error
            provider.frozen = frozen - (frozen & required or frozen & parents or frozen)


class _Holding(Provider):
    def __init__(self, solver: Legacy, query: Query, hold: Hold, direct: Mapping[str, File]):
        super().__init__(solver, query)
        self._hold, self._direct = hold, direct
        files, order = hold.graph.files, tag_order(query.python, solver.glibc_minor)

        def survives(name: str, file: File) -> bool:
            tagged = not file.tags or file.tags & order.keys() or name.startswith("nvidia-")
            return bool(tagged) and (not file.url or self.installs(name, file))

        same = query.python == hold.graph.python
        self._kept = {name: f for name, f in files.items() if same or survives(name, f)}
        self.frozen = set(self._kept) - set(hold.named)

    def find_matches(
        self,
        identifier: Key,
        requirements: Mapping[Key, Iterator[Requirement]],
        incompatibilities: Mapping[Key, Iterator[Pick]],
    ) -> Any:
        name = identifier[0]
        items = [*requirements[identifier], *(item for item in self._limits if item.name == name)]
        rejected = {pick.file.name for pick in incompatibilities[identifier]}
        return lambda: (
            Pick(identifier, file)
            for file in self._choices(name, items)
            if file.name not in rejected
        )

    def get_dependencies(self, candidate: Pick) -> list[Requirement]:
        if not candidate.file.url:
            return []
        needed = super().get_dependencies(candidate)
        return list(self._hold.eased((candidate.key[0], item) for item in needed))

    def _choices(self, name: str, items: list[Requirement]) -> Iterator[File]:
        first = self._direct.get(name) or self._kept.get(name)
        if first and all(allows(item, first) for item in items):
            yield first
        if name in self.frozen or name in self._direct:
            return
        before = self._hold.graph.files.get(name)
        files = [f for f in self.usable(name) if all(allows(item, f) for item in items)]
        same = [f for f in files if before and f.version == before.version]
        if not any(c.operator in ("==", "===") for item in items for c in item.specifier):
            files = [f for f in files if f in same or not f.yanked]
        files = [f for f in files if f in same or not f.version.is_prerelease] or files
        for file in self._nearest_first(files, before) if before else files:
            if not (first and file.version == first.version) and self.installs(name, file):
                yield file

    def _nearest_first(self, files: list[File], before: File) -> list[File]:
        above = sorted((f for f in files if f.version > before.version), key=lambda f: f.version)
        below = sorted((f for f in files if f.version < before.version), key=lambda f: f.version)
        ahead = above + below[::-1] if self._hold.upward else below[::-1] + above
        same = [f for f in files if f.version == before.version]
        return same + sorted(ahead, key=lambda file: not file.tags)
