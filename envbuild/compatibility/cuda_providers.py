"""Choose where a stack's CUDA libraries come from, and which cuDNN goes with them."""

import datetime
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

from envbuild.compatibility.rules import judge_cudnn
from envbuild.matrix.schema import CudnnRelease
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import (
    is_in_series,
    parse_version,
    satisfies_specifier,
    version_series,
)
from envbuild.model.request import Request
from envbuild.model.stack import StackPart
from envbuild.model.target import Machine

CudaOrigin = Literal["framework", "wheels", "conda", "base"]

FIRST_NVCC = "12.0"
"""The oldest CUDA series for which conda-forge has nvcc."""
_FIRST_NCCL = "10.1"
"""The oldest CUDA series for which conda-forge has NCCL."""


class CudaProvider(NamedTuple):
    """Where the CUDA libraries come from that no framework in the stack brings itself."""

    origin: CudaOrigin = "framework"
    """``base`` means that no index has them, so the user's base image must."""
    cudnn: str | None = None
    adds_cudnn: bool = False
    """Whether cuDNN is one of those libraries."""


class _CudnnLimits(NamedTuple):
    """All that limits the choice of a cuDNN release."""

    cuda: str
    pinned: str | None
    """The version that a framework's build pins or bundles."""
    specifiers: frozenset[str]
    """The ranges that the other builds accept."""
    requested: str | None
    machines: tuple[Machine, ...]

    def allows_release(self, cudnn: str, matrix: Matrix) -> bool:
        return (
            is_in_series(cudnn, self.requested)
            and is_in_series(cudnn, self.pinned)
            and all(satisfies_specifier(cudnn, specifier) for specifier in self.specifiers)
            and not any(
                judge_cudnn(cudnn, self.cuda, machine, matrix).problems for machine in self.machines
            )
        )


def choose_cuda_provider(
    parts: Sequence[StackPart],
    cuda: str,
    request: Request,
    machines: Sequence[Machine],
    matrix: Matrix,
) -> CudaProvider | None:
    """Return the best way to give these builds one CUDA and one cuDNN, or None if there is none."""
    pins = {build.cudnn for _, build in parts if build.cudnn}
    specifiers = frozenset(
        build.cudnn_range
        for framework, build in parts
        if build.cudnn_range and not framework.cudnn_optional
    )
    if request.cudnn and not pins and not specifiers:
        # An optional cuDNN counts only if the user asked for cuDNN and nothing else uses it.
        specifiers = frozenset(build.cudnn_range for _, build in parts if build.cudnn_range)
        if not specifiers:
            return None
    if len(pins) > 1:
        return None

    origin = _choose_origin(parts, cuda, matrix)
    uses_cuda_wheels = any(part.shares_cuda and part.build.package for part in parts)
    if origin in ("conda", "base") and uses_cuda_wheels:
        # The image would have two copies of CUDA.
        return None
    if not pins and not specifiers:
        return CudaProvider(origin)

    limits = _CudnnLimits(cuda, next(iter(pins), None), specifiers, request.cudnn, tuple(machines))
    has_cudnn_wheel = any(build.cudnn and "cudnn" not in build.bundled for _, build in parts)
    if limits.pinned and (has_cudnn_wheel or not specifiers):
        if not limits.allows_release(limits.pinned, matrix):
            return None
        return CudaProvider(origin, limits.pinned)
    return _add_cudnn(origin, limits, request.as_of, matrix)


def links_nccl(parts: Sequence[StackPart]) -> bool:
    """Return whether any of these builds needs NCCL in order to load."""
    return any(part.build.links_nccl for part in parts)


def lacks_nccl(parts: Sequence[StackPart], cuda: str) -> bool:
    """Return whether these builds need NCCL, and no index has it for this CUDA series."""
    return links_nccl(parts) and parse_version(cuda) < parse_version(_FIRST_NCCL)


def _choose_origin(parts: Sequence[StackPart], cuda: str, matrix: Matrix) -> CudaOrigin:
    if any(not (build.package or build.image) for _, build in parts):
        return "base"
    if all(part.brings_cuda for part in parts):
        return "framework"
    if lacks_nccl(parts, cuda):
        return "base"
    if matrix.toolkits[cuda].wheels:
        return "wheels"
    if matrix.toolkits[cuda].conda:
        return "conda"
    return "base"


@cache
def _add_cudnn(
    origin: CudaOrigin, limits: _CudnnLimits, as_of: datetime.date | None, matrix: Matrix
) -> CudaProvider | None:
    """Return a provider that adds a cuDNN release within the limits, if there is one."""
    releases = [
        release
        for release in _list_cudnn_releases(limits.cuda, matrix)
        if limits.allows_release(release.cudnn, matrix)
    ]
    if not releases:
        return None

    if origin in ("wheels", "framework"):
        wheels = [(release.wheel, release.cudnn) for release in releases if release.wheel]
        if not wheels:
            return None
        published = [cudnn for day, cudnn in wheels if as_of is None or day <= as_of]
        # If no wheel existed yet on that day, the oldest one is the closest.
        cudnn = published[-1] if published else wheels[0][1]
        return CudaProvider(origin, cudnn, adds_cudnn=True)

    on_conda = [release for release in releases if release.conda]
    if origin == "conda" and on_conda:
        # The oldest is the closest to what these old frameworks were tested with.
        return CudaProvider(origin, on_conda[0].cudnn, adds_cudnn=True)

    # The user's base has one of these releases, so the stack names only what they have in common.
    series = {version_series(release.cudnn) for release in releases}
    common = series.pop() if len(series) == 1 else str(parse_version(releases[-1].cudnn).major)
    return CudaProvider("base", common, adds_cudnn=True)


@cache
def _list_cudnn_releases(cuda: str, matrix: Matrix) -> list[CudnnRelease]:
    """Return the cuDNN releases for a CUDA series, oldest first."""
    releases = [release for release in matrix.cudnn if is_in_series(cuda, release.cuda)]
    return sorted(releases, key=lambda release: parse_version(release.cudnn))
