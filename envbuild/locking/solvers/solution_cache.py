"""Remember solutions, and reuse one for a stricter query that it satisfies too."""

import re
from collections import defaultdict

from envbuild.locking.solvers.interface import ConflictError, Solution, SolverQuery
from envbuild.model.platform import Platform
from envbuild.projects.metadata.requirement_lists import active_requirements


class SolutionCache:
    """The solutions that a solver has found. Several threads may share it.

    The stack search often repeats a query with more limits, such as ``torch<=2.7.1``. If the first
    solution is within them, it is the answer, and a solve of several seconds is saved.
    """

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._entries: defaultdict[str, list[tuple[SolverQuery, Solution]]] = defaultdict(list)
        self._conflicts: dict[str, ConflictError] = {}

    def add(self, query: SolverQuery, solution: Solution) -> None:
        """Remember the solution of a query."""
        self._entries[_without_limits(query)].append((query, solution))

    def add_conflict(self, query: SolverQuery, error: ConflictError) -> None:
        """Remember that a query has no solution."""
        self._conflicts[repr(query)] = error

    def find(self, query: SolverQuery) -> Solution | None:
        """Return a solution of this query, or None if none is known.

        If the same query has failed before, raise its ``ConflictError`` again.
        """
        if repr(query) in self._conflicts:
            raise self._conflicts[repr(query)]
        for solved, solution in self._entries[_without_limits(query)]:
            if _also_solves(query, solved, solution, self._platform):
                return solution
        return None

    def clear(self) -> None:
        """Forget every solution and conflict."""
        self._entries.clear()
        self._conflicts.clear()


def _without_limits(query: SolverQuery) -> str:
    return repr(query._replace(constraints=[], excluded=()))


def _also_solves(
    query: SolverQuery, solved: SolverQuery, solution: Solution, platform: Platform
) -> bool:
    """Return whether ``query`` only adds limits to ``solved``, and the solution is within them."""
    if not set(solved.constraints) <= set(query.constraints):
        return False
    if not set(solved.excluded) <= set(query.excluded):
        return False
    if not solution.files.keys().isdisjoint(set(query.excluded) - set(solved.excluded)):
        return False
    added = set(query.constraints) - set(solved.constraints)
    for constraint in active_requirements(added, query.python, platform):
        file = solution.files.get(constraint.name)
        if file is None:
            continue
        if constraint.url or not constraint.specifier.contains(file.version, prereleases=True):
            return False
        # Such a constraint makes uv consider pre-releases, which it may have passed over.
        if constraint.specifier.prereleases and not re.search("[=!]=", str(constraint.specifier)):
            return False
    return True
