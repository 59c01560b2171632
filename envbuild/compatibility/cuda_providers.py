"""Where a stack's CUDA and cuDNN come from, and which cuDNN that allows."""

import datetime
from collections.abc import Sequence
from typing import Literal, NamedTuple

from envbuild.compatibility.rules import judge_cudnn
from envbuild.matrix.schema import Cudnn
from envbuild.matrix.tables import GLOBAL, until_reload
from envbuild.matrix.versions import in_series, satisfies, series, version
from envbuild.model.request import Request
from envbuild.model.stack import Part
from envbuild.model.target import Machine

Origin = Literal["framework", "wheels", "conda", "base"]

FIRST_NVCC = "12.0"
"""conda-forge has no nvcc for an older CUDA."""
# Nor any NCCL for one older than this.
_FIRST_NCCL = "10.1"


class Supply(NamedTuple):
    origin: Origin = "framework"
    """Of the libraries that no framework brings. ``base`` means that no source offers them."""
    cudnn: str | None = None
    adds_cudnn: bool = False
    """Whether cuDNN is among those libraries."""


def supply(
    parts: Sequence[Part], cuda: str, request: Request, machines: Sequence[Machine]
) -> Supply | None:
    """The best way to give these builds one CUDA and one cuDNN, if there is any."""
    pinned = {part.build.cudnn for part in parts if part.build.cudnn}
    ranges = frozenset(b.cudnn_range for f, b in parts if b.cudnn_range and not f.cudnn_optional)
    if request.cudnn and not pinned and not ranges:
        # An optional cuDNN limits the choice only where the user asked for one for its sake.
        ranges = frozenset(build.cudnn_range for _, build in parts if build.cudnn_range)
    if len(pinned) > 1 or (request.cudnn and not pinned and not ranges):
        return None
    origin = _origin(parts, cuda)
    if origin in ("conda", "base") and any(
        part.shares_cuda for part in parts if part.build.package
    ):
        return None
    if not pinned and not ranges:
        return Supply(origin)
    pin = next(iter(pinned), None)
    shared = any(build.cudnn and "cudnn" not in build.bundled for _, build in parts)
    adds = bool(ranges) and not shared
    return _with_cudnn(origin, cuda, pin, adds, ranges, request.cudnn, request.as_of, (*machines,))


def links_nccl(parts: Sequence[Part]) -> bool:
    return any(build.links_nccl for _, build in parts)


def lacks_nccl(parts: Sequence[Part], cuda: str) -> bool:
    return links_nccl(parts) and version(cuda) < version(_FIRST_NCCL)


def _origin(parts: Sequence[Part], cuda: str) -> Origin:
    toolkit = GLOBAL.toolkits[cuda]
    if any(not (build.package or build.image) for _, build in parts):
        return "base"
    if all(part.brings_cuda for part in parts):
        return "framework"
    if lacks_nccl(parts, cuda):
        return "base"
    return "wheels" if toolkit.wheels else "conda" if toolkit.conda else "base"


@until_reload
def _with_cudnn(
    origin: Origin,
    cuda: str,
    pin: str | None,
    adds: bool,
    ranges: frozenset[str],
    wanted: str | None,
    as_of: datetime.date | None,
    machines: tuple[Machine, ...],
) -> Supply | None:
    def suits(cudnn: str) -> bool:
        return (
            in_series(cudnn, wanted)
            and in_series(cudnn, pin)
            and all(satisfies(cudnn, allowed) for allowed in ranges)
            and not any(judge_cudnn(cudnn, cuda, machine).problems for machine in machines)
        )

    if pin and not adds:
        return Supply(origin, pin) if suits(pin) else None
    rows = [row for row in _releases(cuda) if suits(row.cudnn)]
    if origin == "conda" and (packaged := [row for row in rows if row.conda]):
        # The oldest is the nearest to what these old frameworks were tested with.
        return Supply(origin, packaged[0].cudnn, True)
    if origin in ("wheels", "framework") and (wheels := [row for row in rows if row.wheel]):
        known = [row for row in wheels if not (as_of and row.wheel and row.wheel > as_of)]
        return Supply(origin, (known or wheels[:1])[-1].cudnn, True)
    if not rows or origin in ("wheels", "framework"):
        return None
    # The user's base brings one of these, so the stack says only what they have in common.
    names = {series(row.cudnn) for row in rows}
    common = names.pop() if len(names) == 1 else str(version(rows[-1].cudnn).major)
    return Supply("base", common, True)


@until_reload
def _releases(cuda: str) -> list[Cudnn]:
    found = (row for row in GLOBAL.cudnn if in_series(cuda, row.cuda))
    return sorted(found, key=lambda row: version(row.cudnn))
