"""Keep a lock's files, git commits and build tools when its project is locked again."""

import re
from collections.abc import Collection
from urllib.parse import quote

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.locking.repository.content_checks import is_locked_from
from envbuild.locking.repository.stored_form import UNPINNED_SHA256
from envbuild.locking.sdists.build_recipes import is_abi_dependency
from envbuild.matrix.tables import Matrix
from envbuild.model.direct_requirement import parse_direct_reference
from envbuild.model.lock import STACK_LAYERS, Lock, LockedFile
from envbuild.model.request import Request

_EXPLANATION = re.compile(r"where uv would choose|differ from uv's choice|^Python .* was chosen")


def pin_git_commits(request: Request, unchanged: Collection[str], previous: Lock) -> Request:
    """Return the request with each git branch or tag replaced by the commit in ``previous``.

    Only the ``unchanged`` requirements are pinned. One that the request lacks, because it is a
    dependency of a local project, is added.
    """
    pinned = {}
    for text in unchanged:
        requirement = Requirement(text)
        direct = parse_direct_reference(requirement)
        if direct is None or direct.kind != "git":
            continue
        entries = [
            entry
            for entry in previous.sdists
            if entry.recipe and entry.recipe.subdirectory == direct.subdirectory
            if is_locked_from(entry, requirement)
        ]
        if len(entries) == 1 and entries[0].url and requirement.url:
            commit = entries[0].url.rpartition("@")[2]
            _, separator, fragment = requirement.url.partition("#")
            requirement.url = f"git+{direct.location}@{quote(commit)}{separator}{fragment}"
            pinned[text] = str(requirement)
    overridden = {Requirement(text).name for text in request.overrides}
    added = [
        new
        for old, new in pinned.items()
        if old not in request.requirements and Requirement(old).name not in overridden
    ]
    requirements = [pinned.get(text, text) for text in request.requirements]
    return structs.replace(
        request,
        requirements=(*requirements, *added),
        overrides=tuple(pinned.get(text, text) for text in request.overrides),
    )


def keep_wheel_files(lock: Lock, previous: Lock, movable: Collection[str]) -> Lock:
    """Return the lock with the previous wheel of each release that has not moved.

    An index may since have gained another wheel of the release, or swapped a file's contents.
    Neither may get into the lock unasked. The ``movable`` packages take their new files.
    """
    if (lock.stack.python, lock.base) != (previous.stack.python, previous.base):
        return lock
    old_wheels = {
        (wheel.name, wheel.version): wheel
        for wheel in previous.wheels
        if not wheel.url and wheel.sha256 != UNPINNED_SHA256
    }
    wheels = []
    for wheel in lock.wheels:
        old = old_wheels.get((wheel.name, wheel.version))
        if old and not wheel.url and wheel.name not in movable:
            wheel = structs.replace(old, layer=wheel.layer)
        wheels.append(wheel)
    return structs.replace(lock, wheels=tuple(wheels))


def keep_explanations(lock: Lock, previous: Lock) -> Lock:
    """Return the lock with the previous notes on why versions differ from uv's, if none has moved.

    Locking again pins those versions, so it no longer finds out what forced them.
    """
    if lock.stack != previous.stack or not set(previous.wheels) <= set(lock.wheels):
        return lock
    notes = [note for note in previous.notes if note in lock.notes or _EXPLANATION.search(note)]
    return structs.replace(lock, notes=tuple(dict.fromkeys([*notes, *lock.notes])))


def keep_build_recipes(
    lock: Lock, previous: Lock, upgraded: Collection[str], matrix: Matrix
) -> Lock:
    """Return the lock with the previous build tools of each source package, where they still fit.

    A recipe that has one of the ``upgraded`` packages as a tool gets its new tools.
    """
    can_keep_tools = _list_build_inputs(lock, matrix) == _list_build_inputs(previous, matrix)
    old_entries = {entry.name: entry for entry in previous.sdists}
    entries = []
    for entry in lock.sdists:
        old = old_entries.get(entry.name)
        if old and old.recipe and entry.recipe:
            is_same_commit = entry.recipe.origin == "git" and entry.url == old.url
            if is_same_commit and entry.sha256 == old.sha256:
                entry = _with_version_of(old, entry)
            assert entry.recipe
            has_upgraded_tool = any(tool.name in upgraded for tool in old.recipe.tools)
            has_same_needs = entry.recipe.requires == old.recipe.requires
            if can_keep_tools and has_same_needs and not has_upgraded_tool:
                recipe = structs.replace(entry.recipe, tools=old.recipe.tools)
                entry = structs.replace(entry, recipe=recipe)
        entries.append(entry)
    return structs.replace(lock, sdists=tuple(entries))


def _with_version_of(old: LockedFile, entry: LockedFile) -> LockedFile:
    """Restore a version that came from a git tag, which a bare commit does not tell."""
    assert entry.recipe
    variables = dict(entry.recipe.variables)
    if variables.get("SETUPTOOLS_SCM_PRETEND_VERSION") == entry.version:
        variables["SETUPTOOLS_SCM_PRETEND_VERSION"] = old.version
    recipe = structs.replace(entry.recipe, variables=variables)
    return structs.replace(entry, version=old.version, file=old.file, recipe=recipe)


def _list_build_inputs(lock: Lock, matrix: Matrix) -> tuple[str, list[str]]:
    """Return the Python and the wheels that the choice of build tools depends on."""
    wheels = [
        wheel.file
        for wheel in lock.wheels
        if wheel.layer in STACK_LAYERS or is_abi_dependency(wheel.name, matrix)
    ]
    return lock.stack.python, wheels
