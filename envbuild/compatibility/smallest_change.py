"""When nothing fits: the smallest change to the request that lets a stack fit."""

import datetime
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct, structs
from packaging.requirements import Requirement

from envbuild.compatibility.alternatives import MAX_CANDIDATES, version_named
from envbuild.compatibility.candidates import Candidate, candidates
from envbuild.compatibility.overrides import subject
from envbuild.compatibility.requested_frameworks import Want, companion_releases, wants_of
from envbuild.matrix.schema import Build
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import admits_series, in_series, series, version
from envbuild.model.request import Request, parse_requirement
from envbuild.model.target import Machine

NEVER = 'sys_platform=="never"'
"""An override with this marker leaves its package out."""


class Change(Struct, frozen=True):
    """Flags to add to a command line."""

    overrides: tuple[str, ...] = ()
    python: str | None = None
    cuda: str | None = None
    cudnn: str | None = None
    as_of: str | None = None

    def then(self, later: "Change") -> "Change":
        both = {subject(parse_requirement(t).name): t for t in (*self.overrides, *later.overrides)}
        given = {name: value for name, value in structs.asdict(later).items() if value}
        return structs.replace(self, **given | {"overrides": tuple(both.values())})


def changes(request: Request, machines: Sequence[Machine], *, vendor: bool) -> Iterator[Change]:
    """One for each stack that fits the machines, the smallest first."""
    wants = wants_of(request)
    free = [Want(want.framework) for want in wants]
    unpinned = Request(cuda_compat=request.cuda_compat)
    anchors = [_anchor(want) for want in wants]
    # What is pinned already may fit, though it lies beyond the limit of the wider search.
    searches = [free, *([*wants[:n], free[n], *wants[n + 1 :]] for n in range(len(wants))), wants]
    found = [
        _measured(candidate, wants, anchors, request)
        for some in dict.fromkeys(map(tuple, searches))
        for candidate in islice(candidates(some, unpinned, machines, vendor=vendor), MAX_CANDIDATES)
        if request.base or not candidate.needs_base
    ]
    return iter(dict.fromkeys(change for _, change in sorted(found, key=lambda pair: pair[0])))


def _anchor(want: Want) -> str | None:
    """The release that the request would have had on a machine that suited it."""
    own = Want(want.framework, want.requirements)
    if best := next(candidates([own], Request(), (), vendor=True), None):
        return best.parts[0].build.version
    named = version_named(i for i in want.requirements if i.name not in want.framework.companions)
    return named.public if named else None


def _measured(
    candidate: Candidate, wants: Sequence[Want], anchors: Sequence[str | None], request: Request
) -> tuple[tuple[int, ...], Change]:
    """A framework's release matters most to old code, then Python, and CUDA least."""
    allowed = [python for python in candidate.pythons if _allows(request, python)]
    python = allowed[0] if allowed else _nearest_python(candidate, request)
    moved, capped, distance = [], [], 0
    paired: list[str] = []
    for want, anchor, (framework, build) in zip(wants, anchors, candidate.parts, strict=True):
        if _keeps_own_pin(want, build, python):
            paired += _companions(want, build)
        elif not Want(framework, want.requirements).pythons_for(build, [python]):
            moved.append(f"{framework.name}=={build.version}")
            distance += _releases_between(framework.builds, anchor, build.version)
        capped += [c for c in build.caps if want.clash(structs.replace(build, caps=(c,)), python)]
    late = _days_late(candidate, python, request.as_of)
    pins = {
        name: series(value)
        for name, value in (("cuda", candidate.cuda), ("cudnn", candidate.cudnn))
        if value and not in_series(value, getattr(request, name))
    }
    change = Change(
        (*moved, *paired, *dict.fromkeys(capped)),
        python=None if allowed else python,
        as_of=str(request.as_of + datetime.timedelta(late)) if late and request.as_of else None,
        **pins,
    )
    return (len(moved), not allowed, distance, late, len(capped + paired), len(pins)), change


def _keeps_own_pin(want: Want, build: Build, python: str) -> bool:
    """Whether the framework itself is pinned to this very release, whatever its companions say."""
    own = tuple(item for item in want.requirements if item.name not in want.framework.companions)
    is_pinned = any(clause.operator == "==" for item in own for clause in item.specifier)
    named = {item.name for item in want.requirements} & want.framework.companions
    fits = is_pinned and named <= build.companions.keys()
    return fits and bool(Want(want.framework, own).pythons_for(build, [python]))


def _companions(want: Want, build: Build) -> list[str]:
    return [
        f"{name}=={releases[0]}"
        for name, releases in build.companions.items()
        if not companion_releases(build, name, want.requirements)
    ]


def _allows(request: Request, python: str) -> bool:
    span = request.requires_python
    return in_series(python, request.python) and (not span or admits_series(span, python))


def _nearest_python(candidate: Candidate, request: Request) -> str:
    asked = version_named([Requirement(f"python{request.requires_python or ''}")])
    major, minor = (
        *(version(request.python) if request.python else asked or version("3")).release,
        0,
    )[:2]
    return min(
        candidate.pythons, key=lambda p: (version(p).major != major, abs(version(p).minor - minor))
    )


def _releases_between(builds: Sequence[Build], anchor: str | None, release: str) -> int:
    if anchor is None:
        return 0
    low, high = sorted([version(anchor), version(release)])
    between = {v for build in builds if low <= (v := version(build.version)) <= high}
    return len(between - {version(anchor)})


def _days_late(candidate: Candidate, python: str, as_of: datetime.date | None) -> int:
    came = max(candidate.released, GLOBAL.python_rows[python].released)
    return max((came - as_of).days, 0) if as_of else 0
