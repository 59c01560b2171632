"""What ``--override`` does to the pins that packages make."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from msgspec import structs
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envbuild.compatibility.overrides import Overrides, subject
from envbuild.compatibility.resolver import IncompatibleError
from envbuild.indexes.python_index import File, Index
from envbuild.locking.solvers.query import ConflictError, Found, Query
from envbuild.locking.solvers.resolvelib_solver import direct_file, parsed
from envbuild.matrix.tables import GLOBAL
from envbuild.model.request import Request, applies
from envbuild.projects.metadata.distribution_metadata import metadata_of

T = TypeVar("T")


def overrides_for(request: Request, exact: Iterable[str] = ()) -> tuple[str, ...]:
    """The solver's overrides. ``exact`` has the pins of a chosen stack, which stand for theirs."""
    overrides = Overrides(request)
    found = {name: name for moved in overrides.frameworks for name in sorted(moved.companions)}
    for name, item in overrides.given.items():
        if framework := GLOBAL.framework_named(name):
            # Which variant it is, only a chosen stack can say.
            public = SpecifierSet(",".join(str(c).partition("+")[0] for c in item.specifier))
            found |= {package: f"{package}{public}" for package in sorted(framework.packages)}
        else:
            found[name] = str(item)
    pins = {item.name: str(item) for item in parsed(exact) if "===" in str(item.specifier)}
    return tuple(pins.get(name, text) for name, text in found.items())


def gently(request: Request, solve: Callable[[Request], T]) -> T:
    """Replace only the request's own pins, if that is enough.

    With torch overridden to an old release, an unpinned package should go back to a release that
    runs on it, and not stay at its newest with its requirement set aside.
    """
    if (gentle := least(request)) != request:
        with suppress(ConflictError, IncompatibleError):
            return solve(gentle)
    return solve(request)


def least(request: Request) -> Request:
    """Without the overrides that have done their work on the request's own pins."""
    own = {subject(item.name) for item in parsed(request.requirements)}
    kept = (i for i in parsed(request.overrides) if i.marker or subject(i.name) not in own)
    return structs.replace(request, overrides=tuple(map(str, kept)))


def with_extras(query: Query, solved: Mapping[str, Found], index: Index) -> Query:
    """With the extras that anything asks of an overridden package, which uv would drop."""
    overrides = {item.name: item for item in parsed(query.overrides)}
    plain = {name for name in overrides if name in solved and not _is_fitted(name)}
    if not plain:
        return query
    reached = [item for _, item in active_requirements(query, solved, index)]
    before = tuple(map(str, overrides.values()))
    for name in plain:
        overrides[name].extras |= {e for item in reached if item.name == name for e in item.extras}
    after = tuple(map(str, overrides.values()))
    return query if after == before else query._replace(overrides=after)


def active_requirements(
    query: Query, solved: Mapping[str, Found], index: Index
) -> list[tuple[str | None, Requirement]]:
    """Return the query's requirements and all that they lead to, each after who requires it."""

    def stated(found: Found) -> list[Requirement]:
        if found.is_source:
            file = File(found.file, found.url, Version(found.version), frozenset())
        else:
            file = direct_file(found.url)
        return parsed(
            metadata_of(file._replace(sha256=found.sha256, size=found.size), index).requires
        )

    files = {name: found for name, found in solved.items() if not _is_fitted(name)}
    with ThreadPoolExecutor(8) as pool:
        needs = dict(zip(files, pool.map(stated, files.values()), strict=True))
    pending: list[tuple[str | None, Requirement]] = [
        (None, item) for item in parsed(query.requirements) if applies(item, query.python)
    ]
    reached = []
    seen: set[tuple[str, str]] = set()
    while pending:
        parent, item = pending.pop()
        reached.append((parent, item))
        for name, extra in {(item.name, extra) for extra in ("", *item.extras)} - seen:
            seen.add((name, extra))
            pending += [(name, i) for i in needs.get(name, ()) if applies(i, query.python, extra)]
    return reached


def unused(request: Request, solved: Mapping[str, Found], python: str) -> list[str]:
    """A note for each override that met nothing, as a misspelt one would."""
    present = set(map(subject, solved))
    return [
        f"Nothing requires {item.name}, so its override has no effect."
        for name, item in Overrides(request).given.items()
        if name not in present and applies(item, python)
    ]


def _is_fitted(name: str) -> bool:
    return name.startswith("nvidia-") or GLOBAL.framework_named(name) is not None
