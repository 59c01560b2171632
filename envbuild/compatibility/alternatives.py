"""When nothing fits: the nearest stacks that work."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, product, takewhile

from msgspec import structs
from packaging.requirements import Requirement
from packaging.version import Version

from envbuild.compatibility.candidates import Candidate, candidates
from envbuild.compatibility.requested_frameworks import Want
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import series, version
from envbuild.model.request import Request
from envbuild.model.target import Machine

# Several frameworks with no pins have more combinations than are worth looking through.
MAX_CANDIDATES = 5000


def offered(
    field: str, wants: Sequence[Want], pins: Request, machines: Sequence[Machine], *, vendor: bool
) -> list[str]:
    """The series of Python, CUDA or cuDNN that could be pinned, oldest first."""
    requests = [pins]
    if field == "cudnn":
        # An optional cuDNN shows only in the stacks that ask for one.
        majors = {str(version(row.cudnn).major) for row in GLOBAL.cudnn}
        requests = [structs.replace(pins, cudnn=major) for major in majors]
    found = chain(
        *(
            islice(candidates(wants, each, machines, vendor=vendor), MAX_CANDIDATES)
            for each in requests
        )
    )
    values = chain(*(c.pythons if field == "python" else [getattr(c, field)] for c in found))
    # A bare major version stands for whatever a base of the user's own may hold.
    return sorted({series(value) for value in values if value and "." in value}, key=version)


def version_named(requirements: Iterable[Requirement]) -> Version | None:
    named = (
        version(clause.version.removesuffix(".*"))
        for item in requirements
        for clause in sorted(item.specifier, key=str)
        if clause.operator != "==="
    )
    return next(named, None)


def by_nearness(releases: Iterable[str], asked: Version | None) -> list[str]:
    """Nearest first, an older one before a newer. With nothing asked for, newest first."""
    known = sorted(releases, key=version, reverse=True)
    if asked is None:
        return known
    older = [release for release in known if version(release) <= asked]
    newer = [release for release in reversed(known) if release not in older]
    return sorted(known, key=lambda r: older.index(r) if r in older else newer.index(r) + 0.5)


def alternatives(
    wants: Sequence[Want], request: Request, machines: Sequence[Machine], *, vendor: bool
) -> list[Candidate]:
    """Up to three stacks that fit: the same release built otherwise, the nearest, the newest."""

    def first_of(attempts: Iterable[tuple[Sequence[Want], Request]]) -> Iterator[Candidate]:
        for some, pins in attempts:
            found = _buildable(some, pins, machines, vendor)
            if best := next(found, None):
                return chain([best], found)
        return iter(())

    request = structs.replace(request, cuda_compat=False)
    same = earliest(wants, request, machines, vendor=vendor) if request.as_of else None
    loosened = _loosened(wants, structs.replace(request, as_of=None), machines, vendor)
    same = same or next(first_of((wants, pins) for pins in loosened), None)
    any_release = [want._replace(requirements=()) for want in wants]
    free = [Want(want.framework) for want in wants]
    others = first_of(product([any_release, free], [Request(python=request.python), Request()]))
    nearest = newest = next(others, None)
    if newest and wants:
        framework, requirements, _ = wants[0]
        if asked := version_named(i for i in requirements if i.name not in framework.companions):
            order = by_nearness({build.version for build in framework.builds}, asked)
            if same:
                order.sort(key=same.parts[0].build.version.__eq__)
            nearest = min([newest, *others], key=lambda c: order.index(c.parts[0].build.version))
    chosen = {str(c.stack()): c for c in (same, nearest, newest) if c is not None}
    return list(chosen.values())


def _loosened(
    wants: Sequence[Want], request: Request, machines: Sequence[Machine], vendor: bool
) -> Iterator[Request]:
    """The request's pins, then with one of them moved to the nearest that fits, then fewer."""
    yield request
    for field in ("cuda", "python"):
        if asked := getattr(request, field):
            rest = structs.replace(request, **{field: None})
            known = offered(field, wants, rest, machines, vendor=vendor)
            for value in by_nearness(known, version(asked))[:1]:
                yield structs.replace(request, **{field: value})
    yield Request(python=request.python, cuda=request.cuda)
    yield from (Request(python=request.python), Request(cuda=request.cuda), Request())


def earliest(
    wants: Sequence[Want], request: Request, machines: Sequence[Machine], *, vendor: bool
) -> Candidate | None:
    """The first stack that came to satisfy the request on these machines, whatever its day."""
    if not wants:
        return None
    undated = structs.replace(request, as_of=None)
    if (found := next(_buildable(wants, undated, machines, vendor), None)) is None:
        return None
    days = {build.released for want in wants for build in want.framework.builds}
    for day in sorted(day for day in days if not request.as_of or day > request.as_of):
        if first := next(
            _buildable(wants, structs.replace(request, as_of=day), machines, vendor), None
        ):
            return first
    return found


def _buildable(
    wants: Sequence[Want], request: Request, machines: Sequence[Machine], vendor: bool
) -> Iterator[Candidate]:
    found = candidates(wants, request, machines, vendor=vendor)
    return takewhile(lambda candidate: not candidate.needs_base, islice(found, MAX_CANDIDATES))
