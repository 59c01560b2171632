"""Saying where a lock's versions differ from uv's own choice, and what forced each difference."""

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.resolver import Fitting
from envbuild.locking.solvers.solver import Solver
from envbuild.locking.stack_choice import Choice
from envbuild.matrix.versions import span, version
from envbuild.model.request import Request
from envbuild.model.target import Target


def forced_changes(choice: Choice, request: Request, target: Target, *, vendor: bool) -> list[str]:
    """Return a sentence for each forced change, and one for all the changes that follow."""
    notes, followers = [], []
    for name in sorted(choice.wheels.keys() & choice.reference.keys()):
        locked = version(choice.wheels[name].version).public
        expected = version(choice.reference[name].version).public
        if version(locked) == version(expected):
            continue
        reason = _why_framework(name, expected, choice, request, target, vendor)
        reason = reason or _why_package(name, expected, choice)
        if reason:
            notes.append(f"{name} is {locked}, where uv would choose {expected}: {reason}")
        else:
            followers.append(f"{name} {locked} (not {expected})")
    if followers:
        stack = choice.candidate.stack(choice.python)
        notes.append(f"To go with {stack}, these differ from uv's choice: {', '.join(followers)}.")
    return notes


def compiled_releases(choice: Choice, solver: Solver) -> list[str]:
    """Name each release that is built here although it has a wheel for another Python."""
    notes = []
    for name, found in choice.wheels.items():
        source = solver.source_of(found.url)
        if source and source.origin == "index":
            pythons = solver.sdists.pythons_with_wheel(name, version(found.version))
            if pythons:
                notes.append(
                    f"{name} {found.version} has no wheel for Python {choice.python}, so it is "
                    f"built from source. It has wheels for Python {span(pythons)}."
                )
    return notes


def _why_framework(
    name: str, release: str, choice: Choice, request: Request, target: Target, vendor: bool
) -> str | None:
    framework = next((f for f, build in choice.candidate.parts if build.package == name), None)
    if framework is None:
        return None
    wanted = (f"{framework.name}=={release}",)
    alone = structs.replace(request.pins, requirements=wanted, python=choice.python)
    fitting = Fitting(alone, vendor=vendor)
    if fitting.best(target.machines) is None:
        return fitting.problems(target.machines)[0].message
    return "no build of that release for the target goes with the other requirements."


def _why_package(name: str, release: str, choice: Choice) -> str | None:
    for framework, build in choice.candidate.parts:
        subject = f"{framework.name} {build.version}"
        for cap in map(Requirement, (*build.caps, *build.requires)):
            if cap.name == name and not cap.specifier.contains(release, prereleases=True):
                return f"{subject} needs {cap.name}{cap.specifier}."
        if name in build.companions:
            return f"that is the release for {subject}."
    if name in choice.wheels_only:
        return (
            f"that has no wheel for Python {choice.python}, and a framework's own dependencies "
            "are not compiled."
        )
    return None
