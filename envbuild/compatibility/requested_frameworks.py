"""Which frameworks a request asks for, and which of their builds it allows."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from envbuild.compatibility.device_extras import DEVICE_EXTRA, cuda_of_extra, is_cpu_extra
from envbuild.compatibility.other_hardware import refuse_other_hardware
from envbuild.compatibility.overrides import overridden
from envbuild.matrix.schema import Build, Framework
from envbuild.matrix.tables import GLOBAL, until_reload
from envbuild.matrix.versions import floors, in_series, version, within
from envbuild.model.request import Request, applies
from envbuild.util.errors import BadInputError


class Want(NamedTuple):
    """A framework, with all that the request says about it and about its companions."""

    framework: Framework
    requirements: tuple[Requirement, ...] = ()
    others: tuple[Requirement, ...] = ()
    """The request's limits on the packages that some of the builds cap."""

    def __hash__(self) -> int:
        """So that what is worked out for it can be kept. A framework's fields have no hash."""
        return hash((id(self.framework), self.requirements, self.others))

    def clash(self, build: Build, python: str) -> tuple[str, Requirement] | None:
        """A cap of the build, and the requirement that lies wholly above it."""
        pairs = ((cap, item) for item in self.others if applies(item, python) for cap in build.caps)
        return next(((cap, item) for cap, item in pairs if _above(item, _read(cap))), None)

    def pythons_for(self, build: Build, pythons: Sequence[str]) -> list[str]:
        """Those of ``pythons`` on which the build exists and satisfies the request."""
        offered = [python for python in pythons if within(python, build.python)]
        if any(item.marker for item in (*self.requirements, *self.others)):
            return [python for python in offered if self._allows(build, python)]
        return offered if offered and self._allows(build, offered[0]) else []

    def _allows(self, build: Build, python: str) -> bool:
        active = [item for item in self.requirements if applies(item, python)]
        if (self.requirements and not active) or self.clash(build, python):
            return False
        for item in active:
            if not _suits_extras(build, item.extras):
                return False
            if item.name in self.framework.companions:
                if not companion_releases(build, item.name, active):
                    return False
            elif not (
                _admits(item.specifier, build.version, build.variant) and self._is(item, build)
            ):
                return False
        return True

    def _is(self, item: Requirement, build: Build) -> bool:
        """``mxnet-cu112`` means only some of a framework's builds."""
        return item.name in (self.framework.name, *self.framework.aliases, build.package)

    def __str__(self) -> str:
        named = (str(item).partition(";")[0] for item in self.requirements)
        return " ".join(dict.fromkeys(named)) or self.framework.name


def _suits_extras(build: Build, extras: Iterable[str]) -> bool:
    """``jax[cuda12]`` means only some of a framework's builds, and ``jax[cpu]`` none of them."""
    return all(
        in_series(build.cuda[0], cuda_of_extra(extra)) and not is_cpu_extra(extra)
        for extra in extras
    )


def owner(name: str) -> Framework | None:
    """The framework that a package is, or is a companion of."""
    companions = (f for f in GLOBAL.frameworks.values() if name in f.companions)
    return GLOBAL.framework_named(name) or next(companions, None)


def wants_of(request: Request) -> list[Want]:
    """The frameworks in a request, in the order in which it names them."""
    request = overridden(request)
    named, limits = (list(map(_read, each)) for each in (request.requirements, request.constraints))
    for item in named + [limit for limit in limits if owner(limit.name)]:
        if _is_ever_active(item, request):
            refuse_other_hardware(item, is_framework=owner(item.name) is not None)
    ours = [(framework, item) for item in named if (framework := owner(item.name))]
    ours = [(f, item) for f, item in ours if _is_ever_active(item, request)]
    if direct := next((item for _, item in ours if item.url), None):
        raise BadInputError(
            f"{direct.name} cannot be given as a file, since the matrix must know its build.",
            "Name its version instead, and its folder with --find-links.",
        )
    asked = {item.name for _, item in ours}
    wants = []
    for framework in {framework.name: framework for framework, _ in ours}.values():
        items = [item for other, item in ours if other is framework]
        # A constraint limits what is installed anyway, and never picks a distribution itself.
        items += [i for i in limits if i.name == framework.name or i.name in asked]
        mine = (item for item in items if owner(item.name) is framework)
        capped = _capped(Want(framework))
        others = (item for item in named + limits if item.name in capped and item.specifier)
        wants.append(Want(framework, tuple(mine), tuple(others)))
    return wants


def unsupported(request: Request) -> list[str]:
    """The GPU frameworks in a request whose builds the matrix does not know."""
    named = map(_read, overridden(request).requirements)
    found = (
        item.name
        for item in named
        if GLOBAL.is_unsupported(item.name) and _is_ever_active(item, request)
    )
    return list(dict.fromkeys(found))


def check_source_requirements(
    requires: Iterable[str], extras: Collection[str], request: Request
) -> None:
    """Refuse a folder, archive or repository that itself requires other hardware."""
    pythons = [p for p in GLOBAL.pythons if in_series(p, request.python)]
    active = []
    for item in map(Requirement, requires):
        if not item.url and any(applies(item, p, e) for p in pythons for e in ("", *extras)):
            item.name, item.marker = canonicalize_name(item.name), None
            active.append(str(item))
    by_name = tuple(text for text in request.overrides if not Requirement(text).url)
    for item in map(
        Requirement, overridden(Request(tuple(active), overrides=by_name)).requirements
    ):
        if _is_ever_active(item, request):
            refuse_other_hardware(item, is_framework=owner(item.name) is not None)


def replaced_extra_notes(request: Request) -> list[str]:
    """Name each device extra that a framework is not installed with, such as ``cuda12-local``."""
    notes = []
    for want in wants_of(request):
        installed = {build.extra for build in want.framework.builds}
        for item in want.requirements:
            for extra in sorted(filter(DEVICE_EXTRA.fullmatch, item.extras)):
                if canonicalize_name(extra) not in installed:
                    notes.append(
                        f"In place of the extra in {item.name}[{extra}], the image gets the CUDA "
                        "libraries that fit this stack."
                    )
    return list(dict.fromkeys(notes))


def _is_ever_active(item: Requirement, request: Request) -> bool:
    if item.marker is None:
        return True
    pythons = [p for p in GLOBAL.pythons if in_series(p, request.python)] or GLOBAL.pythons
    return any(applies(item, python) for python in pythons)


_read = cache(Requirement)


@until_reload
def _capped(want: Want) -> set[str]:
    return {_read(cap).name for build in want.framework.builds for cap in build.caps}


def _above(item: Requirement, cap: Requirement) -> bool:
    return item.name == cap.name and not all(
        cap.specifier.contains(v, prereleases=True) for v in floors(item.specifier)
    )


def companion_releases(build: Build, name: str, requirements: Iterable[Requirement]) -> list[str]:
    """The releases of a companion that go with a build and satisfy the user, newest first."""
    limits = [item.specifier for item in requirements if item.name == name]
    return [
        release
        for release in build.companions.get(name, ())
        if all(_admits(limit, release, build.variant) for limit in limits)
    ]


def _admits(specifier: SpecifierSet, release: str, variant: str | None) -> bool:
    """``torch==2.7.1+cu126`` names a variant, whichever index it comes from."""
    # 1.6.0.post0 is 1.6.0 with its packaging mended.
    names = [release, release.partition(".post")[0], *([f"{release}+{variant}"] if variant else [])]
    return any(specifier.contains(version(name), prereleases=True) for name in names)
