"""What ``--override`` does to a request's own pins."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from msgspec import structs
from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuild.compatibility.device_extras import ordinary_extras
from envbuild.matrix.schema import Framework
from envbuild.matrix.tables import GLOBAL
from envbuild.model.request import Request


class Overrides:
    """A request's overrides, by what they are about. All names of a framework are one subject."""

    def __init__(self, request: Request) -> None:
        self.given = {subject(item.name): item for item in map(Requirement, request.overrides)}
        named = (GLOBAL.framework_named(name) for name in self.given)
        self.frameworks: list[Framework] = [framework for framework in named if framework]

    def replaced(self, item: Requirement) -> Requirement | None:
        """What stands in a requirement's place, if anything does."""
        if override := self.given.get(subject(item.name)):
            found = Requirement(str(override))
            found.extras |= item.extras - self.dropped_extras(item)
            if item.marker:
                both = f"({item.marker}) and ({found.marker})" if found.marker else item.marker
                found.marker = item.marker if item.marker == found.marker else Marker(str(both))
            return found
        action = self.follows(item.name) if item.specifier or item.url else None
        if action == "unpin":
            item = Requirement(str(item))
            item.specifier, item.url = SpecifierSet(), None
        return None if action == "drop" else item

    def dropped_extras(self, item: Requirement) -> set[str]:
        """Return the extras of a framework that its override replaces.

        An override with extras replaces them all. One without replaces only those for CUDA or the
        CPU, which belong to the release that is being replaced.
        """
        override = self.given.get(subject(item.name))
        if override is None or not GLOBAL.framework_named(item.name):
            return set()
        return item.extras - (override.extras or ordinary_extras(item.extras))

    def follows(self, name: str) -> str | None:
        """What becomes of a pin that only held for the framework's earlier release."""
        for framework in self.frameworks:
            if name in framework.companions:
                return "unpin"
            for row in GLOBAL.followers:
                matches = any(fnmatchcase(name, pattern) for pattern in row.packages.split())
                if matches and row.framework in (None, framework.name):
                    return row.action
        return None

    def touches(self, name: str) -> bool:
        return subject(name) in self.given or self.follows(name) is not None


def subject(name: str) -> str:
    framework = GLOBAL.framework_named(name)
    return framework.name if framework else name


def overridden(request: Request) -> Request:
    """With its own pins replaced. The overrides stay, for the pins that packages make."""
    if not request.overrides:
        return request
    overrides = Overrides(request)
    given = overrides.given.values()
    wanted = [*filter(None, (overrides.replaced(Requirement(t)) for t in request.requirements))]
    # A file has no other way into the lock.
    wanted += [item for item in given if item.url and all(item.name != i.name for i in wanted)]
    limits = [text for text in request.constraints if not overrides.touches(Requirement(text).name)]
    limits += [
        f"{item.name}{item.specifier}" for item in given if item.specifier and not item.marker
    ]
    return structs.replace(
        request,
        requirements=tuple(dict.fromkeys(map(str, wanted))),
        constraints=tuple(limits),
        hashes=tuple(pair for pair in request.hashes if not overrides.touches(pair[0])),
    )


def override_notes(request: Request) -> Iterator[str]:
    """The changes that the user did not spell out."""
    overrides = Overrides(request)
    pinned = [
        item
        for item in map(Requirement, request.requirements + request.constraints)
        if (item.specifier or item.url) and subject(item.name) not in overrides.given
    ]
    moved = " and ".join(framework.name for framework in overrides.frameworks)
    for action, text in (
        ("unpin", "These move with the override of {}, whatever their pins: {}."),
        ("drop", "The overridden {} brings what it needs, so these pins are left out: {}."),
    ):
        if names := sorted({i.name for i in pinned if overrides.follows(i.name) == action}):
            yield text.format(moved, ", ".join(names))
    for item in map(Requirement, request.requirements):
        if dropped := overrides.dropped_extras(item):
            extras = ", ".join(sorted(dropped))
            yield f"The override of {item.name} also replaces its extra {extras}."
    if unhashed := sorted({name for name, _ in request.hashes if overrides.touches(name)}):
        yield f"An override sets aside the hashes given for {', '.join(unhashed)}."
