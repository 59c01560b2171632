"""Every stack that a request allows, best first."""

import datetime
import heapq
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from envbuild.compatibility.cuda_providers import Supply, supply
from envbuild.compatibility.requested_frameworks import Want
from envbuild.compatibility.rules import FITS, Verdict, judge
from envbuild.matrix.schema import Build
from envbuild.matrix.tables import GLOBAL, until_reload
from envbuild.matrix.versions import admits_series, in_series, series, version, within
from envbuild.model.request import Request
from envbuild.model.stack import Part, Stack
from envbuild.model.target import Machine
from envbuild.nvidia import forward_compatibility

# Without a framework or a pin, a package's stray old wheel should not lead to a long-dead Python.
_OLDEST_UNASKED = "3.8"

_Offer = tuple[Part, list[str]]
"""A build, and the Pythons that it can have."""


class Candidate(NamedTuple):
    """A stack whose Python is still open: the user's other packages have a say in that."""

    parts: tuple[Part, ...]
    pythons: tuple[str, ...]
    """Best first."""
    cuda: str | None = None
    supply: Supply = Supply()
    verdict: Verdict = FITS
    compat: str | None = None
    """The CUDA series of the forward-compatibility driver that it brings, if it needs one."""

    @property
    def cudnn(self) -> str | None:
        return self.supply.cudnn

    @property
    def needs_base(self) -> bool:
        return self.supply.origin == "base"

    @property
    def released(self) -> datetime.date:
        return max((part.build.released for part in self.parts), default=datetime.date.min)

    @property
    def from_vendor(self) -> bool:
        return any(part.build.index == "vendor" for part in self.parts)

    def stack(self, python: str | None = None) -> Stack:
        frameworks = {part.framework.name: part.build.version for part in self.parts}
        cudnn = self.cudnn and ".".join(self.cudnn.split(".")[:3])
        return Stack(frameworks, python or self.pythons[0], self.cuda, cudnn)

    def python_warnings(self, python: str) -> list[str]:
        return [
            f"{part.framework.name} {part.build.version} installs on Python {python}, but "
            f"compiles models only up to Python {part.build.python_preferred}."
            for part in self.parts
            if _past_preferred(part, python)
        ]


def candidates(
    wants: Sequence[Want], request: Request, machines: Sequence[Machine], *, vendor: bool
) -> Iterator[Candidate]:
    """The stacks that satisfy the request and fit every machine, in order of preference."""
    pythons = _pythons(request.python, request.requires_python, request.as_of, bool(wants))
    if not wants:
        return iter([Candidate((), pythons)] if pythons else [])
    offers = [_offers(want, pythons, request.as_of, vendor) for want in wants]
    if not all(offers):
        return iter(())
    spans = [{part.build.cuda for part, _ in each} for each in offers]
    streams = [
        _on_cuda(cuda, offers, request, machines)
        for cuda in _series(request.cuda)
        if request.cuda or all(any(within(cuda, span) for span in each) for each in spans)
    ]
    return streams[0] if len(streams) == 1 else heapq.merge(*streams, key=_rank, reverse=True)


@until_reload
def _series(cuda: str | None) -> list[str]:
    return [known for known in GLOBAL.toolkits if in_series(known, cuda)]


@until_reload
def _pythons(
    pin: str | None, span: str | None, as_of: datetime.date | None, for_framework: bool
) -> tuple[str, ...]:
    """The Pythons that the request allows, newest first."""
    known = reversed(GLOBAL.python_rows.values())
    rows = [row for row in known if in_series(row.python, pin)]
    rows = [row for row in rows if not span or admits_series(span, row.python)]
    found = [row.python for row in rows if not as_of or row.released <= as_of]
    alive = [python for python in found if version(python) >= version(_OLDEST_UNASKED)]
    return tuple(found if for_framework or not alive else alive)


def _rank(candidate: Candidate) -> tuple[object, ...]:
    return (
        not candidate.needs_base,
        [version(part.build.version) for part in candidate.parts],
        not candidate.verdict.ptx_warnings,
        not candidate.verdict.fault_warnings,
        not candidate.verdict.driver_warnings,
        not candidate.from_vendor,
        version(candidate.cuda or "0"),
    )


@until_reload
def _offers(
    want: Want, pythons: tuple[str, ...], as_of: datetime.date | None, vendor: bool
) -> list[_Offer]:
    """The builds of a framework that the request allows, newest first."""
    builds = (
        build
        for build in _builds(Want(want.framework, want.requirements))
        if (vendor or build.index == "default") and not (as_of and build.released > as_of)
    )
    return [
        (Part(want.framework, build), allowed)
        for build in builds
        if (allowed := want.pythons_for(build, pythons))
    ]


@until_reload
def _builds(want: Want) -> list[Build]:
    """Those that it allows on any Python. A matrix asks about the same few thousands of times."""
    allowed = (b for b in want.framework.builds if want.pythons_for(b, GLOBAL.pythons))
    return sorted(allowed, key=lambda build: version(build.version), reverse=True)


def _on_cuda(
    cuda: str, offers: Sequence[Sequence[_Offer]], request: Request, machines: Sequence[Machine]
) -> Iterator[Candidate]:
    """The candidates for one CUDA series, newest releases first."""
    compat = forward_compatibility.driver_for(cuda, machines) if request.cuda_compat else None
    machines = forward_compatibility.given(machines, compat)
    released = GLOBAL.toolkits[cuda].released
    too_new = request.as_of and released and released > f"{request.as_of:%Y-%m}"

    def on_series(each: Sequence[_Offer]) -> list[_Offer]:
        if too_new:
            # The CUDA that a release was built with existed before it, whatever the tables say.
            return [offer for offer in each if cuda == offer[0].build.cuda[0]]
        own = [offer for offer in each if within(cuda, offer[0].build.cuda)]
        if own or series(request.cuda or "") != cuda:
            return own
        return [offer for offer in each if offer[0].tolerates(cuda)]

    choices = [
        [offer for offer in on_series(each) if not judge([offer[0]], cuda, None, machines).problems]
        for each in offers
    ]
    for combination in product(*choices):
        parts = tuple(part for part, _ in combination)
        shared = [p for p in combination[0][1] if all(p in allowed for _, allowed in combination)]
        if shared and (libraries := supply(parts, cuda, request, machines)):
            shared.sort(key=lambda python: any(_past_preferred(part, python) for part in parts))
            verdict = judge(parts, cuda, libraries.cudnn, machines)
            yield Candidate(parts, tuple(shared), cuda, libraries, verdict, compat)


def _past_preferred(part: Part, python: str) -> bool:
    limit = part.build.python_preferred
    return limit is not None and version(python) > version(limit)
