"""The files of a changed lock, for one stack."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.requested_frameworks import owner
from envbuild.indexes import urls
from envbuild.indexes.python_index import File
from envbuild.locking.lock_entries import is_library
from envbuild.locking.solvers import solve_pinned
from envbuild.locking.solvers.query import ConflictError, Query, tag_order
from envbuild.locking.solvers.resolvelib_solver import direct_file, parsed
from envbuild.locking.solvers.solver import Solver
from envbuild.locking.stack_requirements import inputs_for
from envbuild.locking.update.pinned_files import Graph, flaw, graph_of
from envbuild.locking.update.requested_changes import Changes, goes_up
from envbuild.model.lock import Lock
from envbuild.model.request import Request, applies
from envbuild.util.errors import BadInputError


class Solved(NamedTuple):
    candidate: Candidate
    files: dict[str, File]
    shared: set[str]
    """The packages that the frameworks need."""


@dataclass(frozen=True)
class Rewheel:
    lock: Lock
    own: Candidate
    changes: Changes
    python: str
    solver: Solver

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self.lock, self.solver)

    def solve(self, candidate: Candidate) -> Solved:
        asked = (*self.changes.frameworks, *self.changes.packages)
        query, hold = self._framework(candidate, self.changes.frameworks, self.python), self._hold
        needed = [self._yielding(item) for item in _active(query.requirements, self.python)]
        needed = list(hold.eased((None, item) for item in needed))
        limits = [self._yielding(item) for item in _active(query.constraints, self.python)]
        limits = [item for item in limits if flaw((None, item)) not in hold.flaws]
        companions = [i.name for i in self.changes.frameworks if _is_companion(i.name)]
        wanted = [_without_url(item) for item in self.changes.packages]
        roots = [*map(str, needed), *wanted, *companions, *self._kept(candidate)]
        direct = {item.name: self._named_file(item.url) for item in asked if item.url}
        direct |= self._from_vendor(query, {*self.graph.files, *companions}, needed, limits)
        excluded = tuple(name for name in query.excluded if name not in self.graph.files)
        query = Query(roots, list(map(str, limits)), self.python, excluded=excluded)
        sdists = self._sdists_to_build(query.constraints)
        try:
            files = solve_pinned.solve(query, hold, sdists | direct, self.solver.legacy)
            direct = sdists | direct
        except solve_pinned.StuckError as error:
            # uv chose those sdists without the lock's frameworks, which may rule them out.
            if sdists.keys().isdisjoint(error.names):
                raise
            files = solve_pinned.solve(query, hold, direct, self.solver.legacy)
        # The image's own pip installs these, and an environment's lock may have none.
        builds = any(not f.tags or self.solver.source_of(f.url) for f in files.values())
        if "pip" not in files and (self.python == "2.7" or builds):
            query = query._replace(requirements=[*roots, "pip"])
            files = solve_pinned.solve(query, hold, direct, self.solver.legacy)
        shared = Graph(files, self.python, self.solver.index).reached(needed)
        return Solved(candidate, files, shared)

    def _sdists_to_build(self, limits: list[str]) -> dict[str, File]:
        """Stubs for the sdists that uv would choose for the new packages.

        Without them, the solver would go back to the last release that has wheels throughout.
        """
        named = {item.name for item in self.changes.packages}
        if not named or self.python == "2.7":
            return {}
        frameworks = tuple(name for name in self.graph.files if owner(name))
        query = Query([*map(str, self.changes.packages)], limits, self.python, excluded=frameworks)
        try:
            solved = self.solver.compile(query)
        except BadInputError:
            # uv refuses some things that a lock may hold, such as a wheel that names a URL.
            return {}
        return {
            name: direct_file(found.url)
            for name, found in solved.items()
            if self.solver.source_of(found.url) and (name in named or name not in self.graph.files)
        }

    @cached_property
    def _before(self) -> Query:
        return self._framework(self.own, (), self.lock.stack.python)

    @cached_property
    def _hold(self) -> solve_pinned.Hold:
        graph, changes = self.graph, self.changes
        roots = [*_active(self._before.requirements, graph.python), *parsed(graph.files)]
        limits = _active(self._before.constraints, graph.python)
        broken = (item for item in limits if item.name in graph.files and not graph.meets(item))
        flaws = graph.flaws(roots) | {flaw((None, item)) for item in broken}
        named = {item.name for item in (*changes.frameworks, *changes.packages)}
        if changes.cuda or changes.cudnn:
            flaws = {found for found in flaws if not _is_nvidias(found[1])}
        # A companion that did not go with its framework is mended by naming it.
        flaws -= {found for found in flaws if found[1] in named and owner(found[1])}
        return solve_pinned.Hold(graph, flaws, named, goes_up(changes, self.lock))

    def _framework(self, candidate: Candidate, asked: Iterable[Requirement], python: str) -> Query:
        """What the stack itself needs. A companion stays where it goes with the new build too."""
        named = {item.name: str(item) for item in asked}
        held = (w for w in self.lock.wheels if _is_companion(w.name) and w.name not in named)
        pins = tuple(f"{wheel.name}=={wheel.version.partition('+')[0]}" for wheel in held)
        query = inputs_for(candidate, Request(tuple(named.values()), pins), python).framework
        return query._replace(constraints=[text for text in query.constraints if text not in pins])

    def _yielding(self, item: Requirement) -> Requirement:
        """The matrix's caps give way to the user, who may be looking for just that breakage."""
        if any(item.name == named.name for named in self.changes.packages):
            item.specifier = SpecifierSet()
        return item

    def _kept(self, candidate: Candidate) -> list[str]:
        """The packages that are in the lock for their own sake, or for a reason that is unknown."""
        graph, had = self.graph, set(self.graph.files)
        requested = had & set(self.lock.requested)
        framework = _active(self._before.requirements, graph.python)
        # Extras are not in the lock, and what they brought looks like this.
        strays = graph.tops(had - graph.reached([*framework, *parsed(requested)]))
        kept = {*requested, *strays}
        if any(not f.url and name not in self._hold.named for name, f in graph.files.items()):
            kept = had - (graph.reached(framework) - requested if candidate != self.own else set())
        if candidate.cuda != self.own.cuda:
            libraries = {name for name in had if is_library(name, graph.files[name].name)}
            kept -= libraries | {"cuda-toolkit"}
        if candidate.parts != self.own.parts:
            kept -= {name for framework, _ in candidate.parts for name in framework.packages}
        return sorted(kept)

    def _named_file(self, url: str) -> File:
        file = direct_file(urls.location(url))
        if not file.tags & tag_order(self.python, self.solver.legacy.glibc_minor).keys():
            raise ConflictError(f"{file.name} is not for Python {self.python} on x86-64 Linux.")
        return file

    def _from_vendor(
        self, query: Query, present: set[str], needed: list[Requirement], limits: list[Requirement]
    ) -> dict[str, File]:
        pins = [*needed, *(item for item in limits if item.name in present)]
        same = self.python == self.lock.stack.python
        moved = [str(item) for item in pins if not (same and self.graph.meets(item))]
        found = self.solver.from_vendor(Query(moved, [], self.python, query.variant))
        return {
            name: direct_file(file.url)._replace(sha256=file.sha256, size=file.size)
            for name, file in found.items()
        }


def _active(texts: Iterable[str], python: str) -> list[Requirement]:
    return [item for item in parsed(texts) if applies(item, python)]


def _is_companion(name: str) -> bool:
    framework = owner(name)
    return framework is not None and name in framework.companions


def _is_nvidias(name: str) -> bool:
    return name.startswith(("nvidia-", "cuda-toolkit"))


def _without_url(item: Requirement) -> str:
    return f"{item.name}[{','.join(sorted(item.extras))}]{item.specifier}"
