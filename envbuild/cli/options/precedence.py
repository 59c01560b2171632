"""Which of a project file's requirements the command line replaces."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.overrides import subject
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import admits_series, in_series
from envbuild.model.direct_requirement import UNNAMED, direct_of
from envbuild.model.request import Request, applies
from envbuild.projects.requirements_files import Requirements
from envbuild.util.errors import BadInputError


def without_replaced(filed: Request, arguments: Sequence[str], files: Requirements) -> Request:
    """Return a project file's request without what the arguments and their ``-r`` files replace."""
    if filed.python and not _allows_python(files, filed.python):
        filed = structs.replace(filed, python=None)
    if not (filed.requirements or filed.overrides):
        return filed

    typed = _active_requirements(arguments)
    replaced: set[str] = set()
    for requirement in [*typed, *_active_requirements(files.requirements)]:
        replaced |= _package_keys(requirement)
    kept = []
    for text in filed.requirements:
        if not replaced or replaced.isdisjoint(_package_keys(Requirement(text))):
            kept.append(text)

    # The file's override would otherwise undo a version that was typed on the command line.
    pinned = {subject(item.name): str(item) for item in typed if item.specifier or item.url}
    overrides = [pinned.get(subject(Requirement(text).name), text) for text in filed.overrides]
    return structs.replace(filed, requirements=tuple(kept), overrides=tuple(overrides))


def _active_requirements(texts: Sequence[str]) -> list[Requirement]:
    """Parse requirements, and drop those whose markers hold in no image."""
    requirements = map(Requirement, Request.parse(texts).requirements)
    pythons = GLOBAL.pythons
    return [item for item in requirements if any(applies(item, python) for python in pythons)]


def _allows_python(files: Requirements, wanted: str) -> bool:
    """Return whether the range of Python versions that ``-r`` files give admits this one."""
    allowed = ",".join(filter(None, files.requires_python))
    series = [python for python in GLOBAL.pythons if in_series(python, wanted)]
    return not (allowed and series) or any(admits_series(allowed, python) for python in series)


def _package_keys(requirement: Requirement) -> set[str]:
    """Return what identifies a requirement's package: its name, and the place of its source."""
    keys = {subject(requirement.name)}
    if direct := direct_of(requirement):
        keys.add(f"{direct.location}#{direct.subdirectory or ''}")
    if requirement.name.startswith(UNNAMED):
        # Imported here, so that a request with no local source starts quickly.
        from envbuild.locking.sdists.local_packages import local_package_name

        # Locking reports a source that cannot be read.
        with suppress(BadInputError, OSError):
            keys.add(local_package_name(requirement) or requirement.name)
    return keys
