"""Write the notes that say where a lock differs from what uv alone would install, and why.

For example, envbuild may lock an older torch than uv would, because the newest needs a newer
driver.
"""

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.resolver import StackFinder
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.stack_search.search_state import StackChoice
from envbuild.matrix.versions import format_version_range, parse_version
from envbuild.model.request import Request
from envbuild.model.target import Target

_CONFLICT_REASON = (
    "the builds of that release that fit the target conflict with the other requirements."
)


def describe_forced_changes(
    choice: StackChoice, request: Request, target: Target, resolver: DependencyResolver
) -> list[str]:
    """Return notes on the locked versions that differ from what uv alone would choose.

    A version with a known reason, such as a framework's limit on NumPy, gets a separate note. All
    other differences are listed together in one last note.
    """
    frameworks = {build.package: framework.name for framework, build in choice.candidate.parts}
    notes = []
    indirect_changes = []
    for name in sorted(choice.files.keys() & choice.plain_uv_files.keys()):
        locked = parse_version(choice.files[name].version).public
        uv_release = parse_version(choice.plain_uv_files[name].version).public
        if parse_version(locked) == parse_version(uv_release):
            continue
        reason: str | None
        if name in frameworks:
            pin = f"{frameworks[name]}=={uv_release}"
            reason = find_framework_problem(pin, choice.python, request, target, resolver)
            reason = reason or _CONFLICT_REASON
        else:
            reason = _why_package_is_rejected(name, uv_release, choice)
        if reason:
            notes.append(f"{name} is {locked}, where uv would choose {uv_release}: {reason}")
        else:
            indirect_changes.append(f"{name} {locked} (not {uv_release})")
    if indirect_changes:
        stack = choice.candidate.stack(choice.python)
        changes = ", ".join(indirect_changes)
        notes.append(f"To go with {stack}, these differ from uv's choice: {changes}.")
    return notes


def describe_source_builds(choice: StackChoice, resolver: DependencyResolver) -> list[str]:
    """Return a note for each release built from source that has a wheel for another Python."""
    _, sources = resolver.split_off_stubs(choice.files)
    notes = []
    for name, source in sources.items():
        if source.origin != "index":
            continue
        pythons = resolver.catalog.pythons_with_wheel(name, parse_version(source.version))
        if pythons and choice.python not in pythons:
            notes.append(
                f"{name} {source.version} has no wheel for Python {choice.python}, so it is "
                f"built from source. It has wheels for Python {format_version_range(pythons)}."
            )
    return notes


def find_framework_problem(
    pin: str, python: str, request: Request, target: Target, resolver: DependencyResolver
) -> str | None:
    """Return why no build that meets a requirement on a framework fits, or None if one does."""
    framework_alone = structs.replace(
        request.without_packages(), requirements=(pin,), python=python
    )
    finder = StackFinder(
        framework_alone, vendor=resolver.sources.vendor_allowed, matrix=resolver.matrix
    )
    if finder.find_best(target.machines) is None:
        return finder.find_problems(target.machines)[0].message
    return None


def _why_package_is_rejected(name: str, release: str, choice: StackChoice) -> str | None:
    for framework, build in choice.candidate.parts:
        framework_release = f"{framework.name} {build.version}"
        for limit in map(Requirement, (*build.caps, *build.requires)):
            if limit.name == name and not limit.specifier.contains(release, prereleases=True):
                return f"{framework_release} needs {limit.name}{limit.specifier}."
        if name in build.companions:
            return f"the locked release is the one published for {framework_release}."
    if name in choice.wheels_only:
        return (
            f"that has no wheel for Python {choice.python}, and a framework's own dependencies "
            "are not compiled."
        )
    return None
