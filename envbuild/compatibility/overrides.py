"""Apply ``--override`` to the requirements and constraints that the user gave.

Overrides also apply to the dependencies that packages declare. ``locking/`` does that part.
"""

from typing import Literal

from msgspec import structs
from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuild.compatibility.device_extras import ordinary_extras
from envbuild.compatibility.locked_builds import repeats_pin
from envbuild.matrix.schema import Framework, matches_patterns
from envbuild.matrix.tables import Matrix
from envbuild.model.request import Request


def unify_framework_name(name: str, matrix: Matrix) -> str:
    """Return the framework's name for any of its package names: ``cupy`` for ``cupy-cuda12x``.

    The name of any other package is returned unchanged.
    """
    framework = matrix.framework_named(name)
    return framework.name if framework else name


class Overrides:
    """Looks up and applies a request's ``--override`` values.

    An override for a framework applies to all its package names: ``cupy==13.0`` also replaces a pin
    of ``cupy-cuda12x``.
    """

    def __init__(self, request: Request, matrix: Matrix) -> None:
        self._matrix = matrix
        self.by_name: dict[str, Requirement] = {}
        """The overrides by package name. For a framework, the key is its main name (``cupy``)."""
        for override in map(Requirement, request.overrides):
            self.by_name[unify_framework_name(override.name, matrix)] = override
        self.frameworks: list[Framework] = [
            matrix.frameworks[name] for name in self.by_name if name in matrix.frameworks
        ]
        """The frameworks that are overridden."""

    def find_override(self, name: str) -> Requirement | None:
        """Return the override for a package, if there is one."""
        return self.by_name.get(unify_framework_name(name, self._matrix))

    def apply_to(self, requirement: Requirement) -> Requirement | None:
        """Return the requirement as the overrides change it, or None if they remove it."""
        override = self.find_override(requirement.name)
        if override:
            replacement = Requirement(str(override))
            replacement.extras |= requirement.extras - self.dropped_extras(requirement)
            if override.marker is None:
                replacement.marker = requirement.marker
            elif requirement.marker and requirement.marker != override.marker:
                replacement.marker = Marker(f"({requirement.marker}) and ({override.marker})")
            return replacement

        if not (requirement.specifier or requirement.url):
            return requirement
        action = self.dependent_pin_action(requirement.name)
        if action == "drop":
            return None
        if action == "unpin":
            unpinned = Requirement(str(requirement))
            unpinned.specifier = SpecifierSet()
            unpinned.url = None
            return unpinned
        return requirement

    def dropped_extras(self, requirement: Requirement) -> set[str]:
        """Return the extras to remove from a requirement on a framework that is overridden.

        If the override names extras, all extras that it does not name are removed. Otherwise, only
        GPU and CPU extras such as ``cuda12`` are removed, since the user chose them for the release
        that is being replaced.
        """
        override = self.find_override(requirement.name)
        if override is None or not self._matrix.framework_named(requirement.name):
            return set()
        return requirement.extras - (override.extras or ordinary_extras(requirement.extras))

    def dependent_pin_action(self, name: str) -> Literal["drop", "unpin"] | None:
        """Return what to do with a pin of the package ``name``, if its framework is overridden.

        Some packages must match a framework's release. If torch is overridden, for example,
        torchvision gives "unpin" (keep the package, in any version), and triton gives "drop"
        (remove the requirement). Return None if the package does not have to match an overridden
        framework.
        """
        for framework in self.frameworks:
            if name in framework.companions:
                return "unpin"
            for row in self._matrix.followers:
                if row.framework in (None, framework.name) and matches_patterns(name, row.packages):
                    return row.action
        return None

    def affects_package(self, name: str) -> bool:
        """Return whether a package is overridden, or must match an overridden framework.

        For example, an override of torch affects both torch and torchvision.
        """
        return self.find_override(name) is not None or self.dependent_pin_action(name) is not None


def apply_overrides(request: Request, matrix: Matrix) -> Request:
    """Return the request with its overrides applied to its requirements and constraints.

    The overrides stay in the request, because locking also applies them to dependencies.
    """
    if not request.overrides:
        return request
    overrides = Overrides(request, matrix)
    lifting = _find_overrides_that_lift_pins(request, matrix)
    requirements = []
    for text in request.requirements:
        requirement = overrides.apply_to(Requirement(text))
        if requirement:
            requirements.append(requirement)
    constraints = [
        text
        for text in request.constraints
        if not overrides.find_override(Requirement(text).name)
        and not lifting.affects_package(Requirement(text).name)
    ]

    required_names = {requirement.name for requirement in requirements}
    for override in overrides.by_name.values():
        # A file or a URL gets into the lock only as a requirement.
        if override.url and override.name not in required_names:
            requirements.append(override)
        if override.specifier and not override.marker:
            constraints.append(f"{override.name}{override.specifier}")

    hashes = [pair for pair in request.hashes if not lifting.affects_package(pair[0])]
    return structs.replace(
        request,
        requirements=tuple(dict.fromkeys(map(str, requirements))),
        constraints=tuple(constraints),
        hashes=tuple(hashes),
    )


def _find_overrides_that_lift_pins(request: Request, matrix: Matrix) -> Overrides:
    """Return the overrides, without those that only repeat a version in another tool's lock."""
    overrides = Overrides(request, matrix).by_name.values()
    lifting = tuple(str(each) for each in overrides if not repeats_pin(each, request))
    return Overrides(Request(overrides=lifting), matrix)


def describe_override_effects(request: Request, matrix: Matrix) -> list[str]:
    """Return a note for each side effect of the overrides, such as a pin that is removed."""
    if not request.overrides:
        return []
    overrides = _find_overrides_that_lift_pins(request, matrix)
    unpinned = set()
    dropped = set()
    for requirement in map(Requirement, request.requirements + request.constraints):
        is_pinned = requirement.specifier or requirement.url
        if is_pinned and not overrides.find_override(requirement.name):
            action = overrides.dependent_pin_action(requirement.name)
            if action == "unpin":
                unpinned.add(requirement.name)
            elif action == "drop":
                dropped.add(requirement.name)

    notes = []
    frameworks = " and ".join(framework.name for framework in overrides.frameworks)
    if unpinned:
        names = ", ".join(sorted(unpinned))
        notes.append(f"The override of {frameworks} also unpins these packages: {names}.")
    if dropped:
        notes.append(
            f"The overridden {frameworks} has its own dependencies, so these pins are removed: "
            f"{', '.join(sorted(dropped))}."
        )
    for requirement in map(Requirement, request.requirements):
        extras = ", ".join(sorted(overrides.dropped_extras(requirement)))
        if extras:
            notes.append(f"The override of {requirement.name} also replaces its extra {extras}.")
    unhashed = sorted({name for name, _ in request.hashes if overrides.affects_package(name)})
    if unhashed:
        notes.append(f"Because of an override, the hashes of {', '.join(unhashed)} are ignored.")
    return notes
