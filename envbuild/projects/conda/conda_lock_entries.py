"""Turn the conda packages of a ``pixi.lock`` or a ``conda-lock.yml`` into specs and pins."""

import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote

from envbuild.model.conda_spec import quote_without_secrets
from envbuild.model.request import MAX_REQUIREMENTS
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import broken_lock_error
from envbuild.util.errors import BadInputError

_PACKAGE_URL = re.compile(
    r"(?P<channel>.+)/(?P<subdir>[\w-]+)/"
    r"(?P<name>[\w.-]+)-(?P<version>[\w.+!]+)-(?P<build>[\w.+]+)\.(?:conda|tar\.bz2)"
)
_MAX_URL_LENGTH = 2000
_HASH_LENGTHS = {"sha256": 64, "md5": 32}


class LockedCondaFile(NamedTuple):
    """One conda package in another tool's lock."""

    url: str
    sha256: str | None = None
    md5: str | None = None
    depends: tuple[str, ...] = ()
    """The match specs, or only the names, of the packages that it needs."""


class CondaPin(NamedTuple):
    """An exact match spec, with the channel and the name in it."""

    channel: str
    name: str
    spec: str


def make_conda_pin(file: LockedCondaFile) -> CondaPin:
    """Return the match spec that only this file satisfies."""
    match = _PACKAGE_URL.fullmatch(unquote(file.url[:_MAX_URL_LENGTH]))
    if not match:
        shown = quote_without_secrets(file.url)
        raise broken_lock_error(f"{shown} is not the URL of a package in a conda channel.")
    name = match["name"].lower()
    fields = [f'version="=={match["version"]}"', f'build="{match["build"]}"']
    algorithm, digest = ("sha256", file.sha256) if file.sha256 else ("md5", file.md5)
    if digest:
        if not re.fullmatch(f"[0-9a-fA-F]{{{_HASH_LENGTHS[algorithm]}}}", digest):
            raise broken_lock_error(f"The {algorithm} of {name} is not a valid hash.")
        fields.append(f'{algorithm}="{digest.lower()}"')
    return CondaPin(match["channel"], name, f"{match['channel']}::{name}[{','.join(fields)}]")


def add_locked_conda_files(
    files: Sequence[LockedCondaFile], declared: DeclaredDependencies
) -> None:
    """Pin each package, and request those that bring all the others.

    A requested package must pass verification's checks, which a mere dependency need not.
    """
    if len(files) > MAX_REQUIREMENTS:
        raise BadInputError(f"There are more packages than the limit, {MAX_REQUIREMENTS}.")
    dependencies: dict[str, list[str]] = {}
    for file in files:
        pin = make_conda_pin(file)
        if pin.name in dependencies:
            raise broken_lock_error(f"It locks the conda package {pin.name} twice.")
        dependencies[pin.name] = [re.split(r"[^\w.-]", spec)[0].lower() for spec in file.depends]
        declared.conda_pins.append(pin.spec)
        if pin.channel not in (channel.rstrip("/") for channel in declared.channels):
            declared.channels.append(pin.channel)
    declared.conda += _find_roots(dependencies)


def _find_roots(dependencies: dict[str, list[str]]) -> list[str]:
    """Return Python, the packages that no other needs, and one package of each leftover cycle."""
    needed = {name for names in dependencies.values() for name in names}
    candidates = sorted(dependencies, key=lambda name: (name != "python", name in needed, name))
    roots = []
    reached = set()
    for candidate in candidates:
        if candidate in reached:
            continue
        roots.append(candidate)
        pending = [candidate]
        while pending:
            name = pending.pop()
            if name not in reached:
                reached.add(name)
                pending += dependencies.get(name, ())
    return roots
