"""Choose the Debian packages that ``apt-get install --no-install-recommends`` would install.

Like apt, this takes the newest version and the first alternative that fits. If that leads to a
dependency that cannot be met, it rules out one of the packages involved and starts again.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from envbuild.locking.debian.available import AvailablePackage, AvailablePackages
from envbuild.locking.debian.relations import Relation
from envbuild.model.debian_file import DebianLayer
from envbuild.util.errors import BadInputError

_MAX_ATTEMPTS = 200


class _Need(NamedTuple):
    """One dependency, which any of its alternatives can meet."""

    alternatives: Sequence[Relation]
    needed_by: AvailablePackage | None
    """None for a package that was asked for."""


class _DeadEndError(Exception):
    """A dependency cannot be met together with the packages that were chosen before it."""

    def __init__(self, need: _Need, in_the_way: Sequence[AvailablePackage]) -> None:
        wanted = " or ".join(map(str, need.alternatives))
        subject = f"{need.needed_by} needs {wanted}, which" if need.needed_by else wanted
        if in_the_way:
            super().__init__(f"{subject} conflicts with {', '.join(map(str, in_the_way))}")
        else:
            super().__init__(f"{subject} is not on the mirror")
        self.involved = [*in_the_way, need.needed_by] if need.needed_by else list(in_the_way)


def solve_debian_packages(
    wanted: Mapping[DebianLayer, Sequence[Relation]],
    available: AvailablePackages,
    kept_versions: Mapping[str, str],
) -> dict[AvailablePackage, DebianLayer]:
    """Return the wanted packages and their dependencies, each with the first layer that needs it.

    ``kept_versions`` has versions by name that are preferred to newer ones.
    """
    pending: deque[frozenset[AvailablePackage]] = deque([frozenset()])
    seen = set(pending)
    dead_ends: list[_DeadEndError] = []
    while pending and len(dead_ends) < _MAX_ATTEMPTS:
        ruled_out = pending.popleft()
        attempt = _Attempt(available, kept_versions, ruled_out)
        try:
            for layer, relations in wanted.items():
                attempt.install(relations, layer)
        except _DeadEndError as dead_end:
            dead_ends.append(dead_end)
            # Moving a kept package to a newer version is tried before moving another to an older.
            involved = sorted(
                dead_end.involved, key=lambda each: each is available.list_versions(each.name)[0]
            )
            for package in reversed(involved):
                if ruled_out | {package} not in seen:
                    seen.add(ruled_out | {package})
                    pending.appendleft(ruled_out | {package})
            continue
        return attempt.layers
    raise BadInputError(
        f"The Debian packages cannot be installed together: {dead_ends[0]}.",
        "Check the names and versions given to --apt.",
    )


class _Attempt:
    """One pass over the dependencies, which never takes back a choice."""

    def __init__(
        self,
        available: AvailablePackages,
        kept_versions: Mapping[str, str],
        ruled_out: frozenset[AvailablePackage],
    ) -> None:
        self.layers: dict[AvailablePackage, DebianLayer] = {}
        self._available = available
        self._kept_versions = kept_versions
        self._ruled_out = ruled_out
        self._chosen_by_provided_name: dict[str, list[AvailablePackage]] = defaultdict(list)
        self._conflicts_by_name: dict[str, list[tuple[Relation, AvailablePackage]]]
        self._conflicts_by_name = defaultdict(list)

    def install(self, relations: Sequence[Relation], layer: DebianLayer) -> None:
        """Add packages and their dependencies, or raise ``_DeadEndError``."""
        certain = deque(_Need([relation], None) for relation in relations)
        # A dependency with alternatives waits, since another package may bring one of them.
        open_choices: deque[_Need] = deque()
        while certain or open_choices:
            need = (certain or open_choices).popleft()
            if self._is_met(need):
                continue
            package = self._choose(need)
            self._add(package, layer)
            for alternatives in package.depends:
                is_real = bool(self._available.list_versions(alternatives[0].name))
                queue = certain if len(alternatives) == 1 and is_real else open_choices
                queue.append(_Need(alternatives, package))

    def _is_met(self, need: _Need) -> bool:
        for relation in need.alternatives:
            # A package that was asked for by its real name is not replaced by one that provides it.
            must_be_real = not need.needed_by and self._available.list_versions(relation.name)
            for package in self._chosen_by_provided_name[relation.name]:
                is_allowed = package.name == relation.name or not must_be_real
                if is_allowed and package.satisfies(relation):
                    return True
        return False

    def _choose(self, need: _Need) -> AvailablePackage:
        in_the_way = []
        for package in self._list_candidates(need):
            conflicting = list(self._find_conflicting(package))
            if not conflicting:
                return package
            in_the_way += conflicting
        raise _DeadEndError(need, list(dict.fromkeys(in_the_way)))

    def _list_candidates(self, need: _Need) -> list[AvailablePackage]:
        """Return the packages that would meet a dependency, best first."""
        candidates = []
        for relation in need.alternatives:
            versions = self._available.list_versions(relation.name)
            if need.needed_by or not versions:
                for name in self._available.list_providers(relation.name):
                    versions += self._available.list_versions(name)
            for package in versions:
                if package.satisfies(relation) and package not in self._ruled_out:
                    candidates.append(package)
        kept = self._kept_versions
        candidates.sort(key=lambda each: each.name not in kept)
        candidates.sort(key=lambda each: kept.get(each.name) != each.version)
        return candidates

    def _find_conflicting(self, package: AvailablePackage) -> Iterator[AvailablePackage]:
        """Yield the chosen packages that cannot be installed together with a package."""
        for other in self._chosen_by_provided_name[package.name]:
            if other.name == package.name:
                yield other
        for relation in package.conflicts:
            for other in self._chosen_by_provided_name[relation.name]:
                if other.satisfies(relation):
                    yield other
        for name in package.provided_versions:
            for relation, other in self._conflicts_by_name[name]:
                if package.satisfies(relation):
                    yield other

    def _add(self, package: AvailablePackage, layer: DebianLayer) -> None:
        self.layers[package] = layer
        for name in package.provided_versions:
            self._chosen_by_provided_name[name].append(package)
        for relation in package.conflicts:
            self._conflicts_by_name[relation.name].append((relation, package))
