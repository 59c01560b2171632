"""When a stack fits and the other packages do not: the fewest pins to move, and by the least.

The solver is only ever asked yes or no, so nothing depends on the words of its complaints.
"""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from msgspec import structs
from packaging.requirements import Requirement
from packaging.version import Version

from envbuild.compatibility.alternatives import MAX_CANDIDATES, version_named
from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.overrides import overridden
from envbuild.compatibility.requested_frameworks import owner
from envbuild.compatibility.resolver import ranked
from envbuild.compatibility.smallest_change import NEVER, Change
from envbuild.indexes.settings import Sources
from envbuild.locking.create_lock import BASE_GLIBC
from envbuild.locking.dependency_overrides import least
from envbuild.locking.sdists.direct_sources import expand
from envbuild.locking.solvers.query import Found, Query
from envbuild.locking.solvers.resolvelib_solver import Provider, parsed
from envbuild.locking.solvers.solver import Solver
from envbuild.locking.stack_requirements import inputs_for
from envbuild.matrix.versions import version
from envbuild.model.request import Request, applies
from envbuild.model.stack import Stack
from envbuild.model.target import Target
from envbuild.util.errors import BadInputError
from envbuild.util.progress import Progress

# After this, the pins that are still undecided move to whichever release is known to work.
SECONDS = 300

Moves = Mapping[str, str | None]
"""For each package its override, or None for its own pin."""


def around_framework(
    stack: Stack, request: Request, target: Target, sources: Sources, progress: Progress
) -> Change:
    """For a package that pins the framework to a release that does not fit.

    It may be compiled against that release, so a release of its own for ``stack`` is better than
    setting its pin aside.
    """
    pins = tuple(f"{name}=={release}" for name, release in stack.frameworks.items())
    pinned = structs.replace(request, requirements=request.requirements + pins)
    moves = loosen(pinned, target, sources, progress)
    is_whole = moves.overrides and not any(text.endswith(NEVER) for text in moves.overrides)
    return moves if is_whole else Change(pins)


def loosen(request: Request, target: Target, sources: Sources, progress: Progress) -> Change:
    """Overrides under which the packages can be solved. It is empty if none were found."""
    solver = Solver(sources, BASE_GLIBC, request.as_of)
    request = overridden(expand(overridden(request), solver, progress).request)
    stacks = islice(ranked(request, target, vendor=sources.vendor_allowed), MAX_CANDIDATES)
    searches: dict[str, _Search] = {}
    for candidate in (each for each in stacks if request.base or not each.needs_base):
        for python in candidate.pythons:
            if python not in searches:
                searches[python] = _Search(request, candidate, python, solver, progress)
    best = min(searches.values(), key=_Search.cost, default=None)
    return Change(best.overrides() if best else ())


class _Search:
    """Frees every pin, and then puts back all that it can."""

    def __init__(
        self, request: Request, stack: Candidate, python: str, solver: Solver, progress: Progress
    ) -> None:
        self._request, self._stack, self._python = request, stack, python
        self._solver, self._progress = solver, progress
        self._usable = Provider(solver.legacy, Query([], [], python)).usable
        self._named = dict.fromkeys(item.name for item in self._active(request.requirements))
        # What the user has overridden already is their decision.
        given = {item.name for item in parsed(request.overrides)}
        self._pins: dict[str, Requirement] = {}
        # A source is most often the repository itself, so its pins may move like a file's.
        theirs = self._active(_required_by_sources(request, python, solver))
        self._forceful = {item.name for item in theirs if item.specifier}
        for item in self._active(request.requirements + request.constraints) + theirs:
            if item.specifier and item.name not in given:
                self._pins.setdefault(item.name, item).specifier &= item.specifier
        self._moves: dict[str, str | None] = {}
        self._solved: dict[str, Found] = {}
        self._forced = least(request).overrides
        self._deadline = float("inf")

    def cost(self) -> tuple[int, Version]:
        """Where pins must move on every Python, the oldest has the nearest releases."""
        count = len(self.lacking())
        return count, version(self._python if count else "0")

    def lacking(self) -> list[str]:
        """The pins that no wheel or plain source meets on this Python."""
        with ThreadPoolExecutor(8) as pool:
            offered = list(pool.map(self._releases, self._pins))
        pairs = zip(self._pins.values(), offered, strict=True)
        return [pin.name for pin, known in pairs if not any(pin.specifier.filter(known, True))]

    def overrides(self) -> tuple[str, ...]:
        lacking = self.lacking()
        # With the rest still pinned the solver has little to try, and often that is enough.
        if not (self._try({name: name for name in lacking}) or self._free_all()):
            return ()
        self._deadline = time.monotonic() + SECONDS
        kept = [name for name in self._pins if self._moves.get(name) == name]
        doubtful = [name for name in lacking if name in kept]
        moved = self._restore({name: None for name in kept if name not in doubtful})
        moved += [name for name in doubtful if not self._try({name: None})]
        for name in moved:
            self._bring_near(name)
        return tuple(filter(None, self._moves.values()))

    def _free_all(self) -> bool:
        """Find a first solution: with no pins, and failing that without some of the packages."""
        free = {name: name for name in self._pins}
        if self._try(free):
            return True
        gentle, self._forced = self._forced, self._request.overrides
        if gentle != self._forced and self._try(free):
            return True
        self._forced = gentle
        if not self._try(free | {name: f"{name}; {NEVER}" for name in self._named}):
            return False
        self._restore({name: free.get(name) for name in self._named})
        return True

    def _restore(self, moves: Moves) -> list[str]:
        """Make as many of these moves as can be made, and name the rest."""
        if not moves or self._try(moves):
            return []
        names = list(moves)
        if len(names) == 1:
            return names
        halves = names[: len(names) // 2], names[len(names) // 2 :]
        return [name for half in halves for name in self._restore({n: moves[n] for n in half})]

    def _bring_near(self, name: str) -> None:
        """Of the releases between its pin and one that works, take the first that works."""
        if name not in self._solved:
            return
        works = version(self._solved[name].version)
        start = version((version_named([self._pins[name]]) or works).public)
        between = [v for v in self._releases(name) if min(start, works) <= v <= max(start, works)]
        ladder = [v for v in between if v != works and not v.is_prerelease]
        ladder = [*sorted(ladder, reverse=works < start), works]
        # The nearest is the likeliest, so it is tried before the rest are halved.
        low, high, step = 0, len(ladder) - 1, 0
        while low < high:
            if self._try({name: f"{name}=={ladder[step]}"}):
                high = step
            else:
                low = step + 1
            step = (low + high) // 2
        is_allowed = self._pins[name].specifier.contains(ladder[high], prereleases=True)
        self._moves[name] = None if is_allowed else f"{name}=={ladder[high]}"

    def _try(self, moves: Moves) -> bool:
        """Keep the moves if the packages can be solved with them."""
        if time.monotonic() > self._deadline:
            return False
        self._progress.detail(", ".join(islice(moves, 3)))
        every = self._moves | dict(moves)
        changed = structs.replace(self._request, overrides=tuple(filter(None, every.values())))
        forced = (text for name, text in every.items() if text and name in self._forceful)
        request = structs.replace(overridden(changed), overrides=(*self._forced, *forced))
        try:
            self._solved = self._solver.compile(
                inputs_for(self._stack, request, self._python).query(), roughly=True
            )
        except BadInputError:
            return False
        self._moves = every
        return True

    def _releases(self, name: str) -> list[Version]:
        return list({file.version for file in self._usable(name) if not file.yanked})

    def _active(self, texts: Sequence[str]) -> list[Requirement]:
        found = (item for item in parsed(texts) if applies(item, self._python))
        return [item for item in found if not (item.url or owner(item.name))]


def _required_by_sources(request: Request, python: str, solver: Solver) -> list[str]:
    found = []
    for item in parsed(request.requirements):
        if item.url and applies(item, python) and (source := solver.source_of(item.url)):
            found += [
                f"{need.name}{need.specifier}"
                for need in parsed(source.description.requires)
                if any(applies(need, python, extra) for extra in ("", *item.extras))
            ]
    return found
