"""Resolving what uv cannot: Python 2.7, for which it takes the wrong ABI.

What an sdist requires is read from the archive, and nothing of it runs.
"""

import datetime
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import resolvelib
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from envbuild.indexes import urls
from envbuild.indexes.python_index import File, Index
from envbuild.locking.solvers.query import (
    ConflictError,
    Found,
    IndexUnreachableError,
    Query,
    tag_order,
)
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import late_release, version
from envbuild.model.request import applies
from envbuild.projects.metadata.distribution_metadata import metadata_of
from envbuild.projects.requirements_syntax import without_idle_stars
from envbuild.util.errors import UnavailableError

_MAX_ROUNDS = 2000
_MAX_SOURCE_SIZE = 50e6
# What builds a source distribution in the image.
BUILDERS = ("setuptools", "wheel")
# NVIDIA's wheels hold no Python code, so they are chosen for the installers' own Python.
_LIBRARY_PYTHON = "3.12"
# The source-only packages of old stacks do not build on later Pythons, and are not needed there.
_LAST_PYTHON_FOR_SOURCES = "3.10"

Key = tuple[str, frozenset[str]]
"""A package's name, and the extras wanted of it."""


class Pick(NamedTuple):
    key: Key
    file: File


@dataclass(frozen=True)
class Legacy:
    index: Index
    glibc_minor: int
    as_of: datetime.date | None

    def compile(self, query: Query) -> dict[str, Found]:
        """Return one file for every package: a wheel, or an sdist of plain Python."""
        try:
            return {name: found_of(file) for name, file in Provider(self, query).solve().items()}
        except resolvelib.ResolutionImpossible as error:
            raise conflict(error.causes, query.python, self.as_of) from error


class Provider(resolvelib.AbstractProvider[Requirement, Pick, Key]):
    def __init__(self, solver: Legacy, query: Query) -> None:
        self._solver, self._query = solver, query
        self._limits = [item for item in parsed(query.constraints) if applies(item, query.python)]
        self._overrides = {item.name: item for item in parsed(query.overrides)}
        self.usable = cache(self._usable_files)
        self.installs = cache(self._installs)

    def solve(self) -> dict[str, File]:
        python = self._query.python
        wanted = [item for item in parsed(self._query.requirements) if applies(item, python)]
        try:
            result = resolvelib.Resolver(self, resolvelib.BaseReporter()).resolve(
                wanted, max_rounds=_MAX_ROUNDS + 3 * len(wanted)
            )
        except resolvelib.ResolutionTooDeep as error:
            raise ConflictError(
                "The requirements cannot be met in a reasonable number of tries.",
                "Pin more of them.",
            ) from error
        except UnavailableError as error:
            raise IndexUnreachableError(error.message, error.hint) from error
        return {name: file for (name, _), file in result.mapping.values()}

    def identify(self, requirement_or_candidate: Requirement | Pick) -> Key:
        item = requirement_or_candidate
        return item.key if isinstance(item, Pick) else (item.name, frozenset(item.extras))

    def get_preference(
        self,
        identifier: Key,
        resolutions: object,
        candidates: object,
        information: Mapping[Key, Iterator[Any]],
        backtrack_causes: Sequence[Any],
    ) -> tuple[bool, bool, bool]:
        """Settle pins and troublemakers first, and what nothing limits last."""
        operators = {c.operator for item in information[identifier] for c in item[0].specifier}
        troubled = any(self.identify(cause[0]) == identifier for cause in backtrack_causes)
        return not operators & {"==", "==="}, not troubled, not operators

    def find_matches(
        self,
        identifier: Key,
        requirements: Mapping[Key, Iterator[Requirement]],
        incompatibilities: Mapping[Key, Iterator[Pick]],
    ) -> Any:
        name = identifier[0]
        items = [*requirements[identifier], *(item for item in self._limits if item.name == name)]
        rejected = {pick.file.name for pick in incompatibilities[identifier]}
        pinned = any(c.operator in ("==", "===") for item in items for c in item.specifier)
        direct = [direct_file(item.url) for item in items if item.url]

        def matches() -> Iterator[Pick]:
            files = direct[:1] or self.usable(name)
            files = [f for f in files if all(allows(item, f) for item in items)]
            files = [f for f in files if pinned or not f.yanked]
            for file in [f for f in files if not f.version.is_prerelease] or files:
                if file.name not in rejected and self.installs(name, file):
                    yield Pick(identifier, file)

        return matches

    def is_satisfied_by(self, requirement: Requirement, candidate: Pick) -> bool:
        return allows(requirement, candidate.file)

    def get_dependencies(self, candidate: Pick) -> list[Requirement]:
        (name, extras), file = candidate
        itself = [f"{name}=={file.version}"] if extras else []
        needed = needs(file, extras, self._query.python, self._solver.index)
        kept = (self._overridden(item) for item in needed if item.name not in self._query.excluded)
        return [item for item in kept if item] + parsed(itself)

    def _overridden(self, item: Requirement) -> Requirement | None:
        if (override := self._overrides.get(item.name)) is None:
            return item
        found = Requirement(str(override))
        found.extras |= item.extras
        return found if applies(found, self._query.python) else None

    def _python_for(self, name: str) -> str:
        python = self._query.python
        return _LIBRARY_PYTHON if name.startswith("nvidia-") and python == "2.7" else python

    def _usable_files(self, name: str) -> list[File]:
        """Each release's best wheel, or else its sdist, newest first."""
        python, as_of = self._python_for(name), self._solver.as_of
        order = tag_order(python, self._solver.glibc_minor)
        every = self._solver.index.files(name)
        files = [file for file in every if runs_on(file.requires_python, python)]
        if as_of and name not in self._query.undated:
            files = [file for file in files if file.uploaded and file.uploaded <= as_of]
        wheels = [file for file in files if file.tags & order.keys()]
        wheels.sort(key=lambda file: max(order[tag] for tag in file.tags & order.keys()))
        best = {file.version: file for file in wheels}
        sources = [file for file in files if not file.tags and (file.size or 0) < _MAX_SOURCE_SIZE]
        # One look at the wheels saves downloading every release of a compiled package.
        if not c_is_optional(name) and any(t.platform != "any" for f in every for t in f.tags):
            sources = []
        sources = [f for f in sources if f.version not in best and builds_sources(python)]
        return sorted([*best.values(), *sources], key=lambda file: file.version, reverse=True)

    def _installs(self, name: str, file: File) -> bool:
        found = metadata_of(file, self._solver.index)
        builds = found.usable and (not found.compiled or c_is_optional(name))
        return builds and runs_on(found.python, self._python_for(name))


def builds_sources(python: str) -> bool:
    return version(python) <= version(_LAST_PYTHON_FOR_SOURCES)


def needs(file: File, extras: Iterable[str], python: str, index: Index) -> list[Requirement]:
    """What a file requires in an image, with what builds it."""
    stated = parsed(metadata_of(file, index).requires)
    active = [item for item in stated if any(applies(item, python, e) for e in ("", *extras))]
    return active + parsed(() if file.tags else BUILDERS)


def found_of(file: File) -> Found:
    return Found(str(file.version), file.name, file.url, file.sha256, file.size)


def c_is_optional(name: str) -> bool:
    return any(name in framework.optional_c for framework in GLOBAL.frameworks.values())


def parsed(texts: Iterable[str]) -> list[Requirement]:
    found = []
    for text in texts:
        try:
            item: Requirement | None = Requirement(without_idle_stars(text))
        except InvalidRequirement:
            # Old packages have versions such as "pytz>dev", which today's rules reject.
            item = _without_version(text)
        if item:
            item.name = canonicalize_name(item.name)
            found.append(item)
    return found


def _without_version(text: str) -> Requirement | None:
    with suppress(InvalidRequirement):
        return Requirement(re.sub(r"^([^;(<>=!~]*)[(<>=!~][^;]*", r"\1", text))
    return None


def allows(item: Requirement, file: File) -> bool:
    return item.specifier.contains(file.version, prereleases=True)


def runs_on(specifier: str | None, python: str) -> bool:
    with suppress(InvalidSpecifier):
        return SpecifierSet(specifier or "").contains(late_release(python))
    return True


def direct_file(url: str) -> File:
    name = urls.file_name(url)
    _, release, _, tags = parse_wheel_filename(name)
    return File(name, url, release, tags)


def conflict(causes: Iterable[Any], python: str, as_of: datetime.date | None) -> ConflictError:
    needs = dict.fromkeys(
        f"{f'{parent.key[0]} {parent.file.version} needs' if parent else 'you require'} "
        f"{item.name}{item.specifier}"
        for item, parent in causes
    )
    when = f" by {as_of}" if as_of else ""
    return ConflictError(
        f"The requirements cannot be met: {'; '.join(list(needs)[:5])}, and no such release came "
        f"out{when} for Python {python} as a wheel or as plain Python source.",
        "Check the name, loosen the requirement, or build a wheel and give --find-links.",
    )
