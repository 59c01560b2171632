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
    """Where an image gets its CUDA libraries, and which cuDNN version it has."""

    origin: CudaOrigin = "framework"
    """The source of the CUDA libraries.

    ``framework``: every framework pins or bundles the libraries that it needs. ``wheels``: envbuild
    adds NVIDIA's wheels. ``conda``: envbuild adds conda-forge's packages. ``base``: no index has
    what is needed, so the user's base image must provide it.
    """
    cudnn: str | None = None
    adds_cudnn: bool = False
    """Whether cuDNN must be added separately, because a framework uses but does not install it."""


class _CudnnLimits(NamedTuple):
    """The conditions that a stack's cuDNN release must meet."""

    cuda: str
    pinned: str | None
    """The exact cuDNN version that a framework's build pins or bundles, if any."""
    specifiers: frozenset[str]
    """The cuDNN version ranges that the builds accept, such as ``>=8.9,<9``."""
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
    """Choose where these framework builds get their CUDA libraries, and a cuDNN that suits all.

    Return None if the builds cannot share one copy of CUDA, or if no cuDNN version suits the
    builds, the request and the machines.
    """
    pins = {build.cudnn for _, build in parts if build.cudnn}
    specifiers = frozenset(
        build.cudnn_range
        for framework, build in parts
        if build.cudnn_range and not framework.cudnn_optional
    )
    if request.cudnn and not pins and not specifiers:
        # Some frameworks also work without cuDNN. Their cuDNN range applies only if the user asked
        # for cuDNN and no other framework needs it.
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


def choose_toolkit_provider(
    cuda: str, request: Request, machines: Sequence[Machine], matrix: Matrix
) -> CudaProvider | None:
    """Choose where an image without a framework gets a CUDA series, and the requested cuDNN.

    Return None if the request names a cuDNN that does not suit this series and the machines.
    """
    toolkit = matrix.toolkits[cuda]
    origin: CudaOrigin = "base"
    if request.devel and parse_version(cuda) < parse_version(FIRST_NVCC):
        origin = "base"
    elif toolkit.wheels:
        origin = "wheels"
    elif toolkit.conda:
        origin = "conda"
    if not request.cudnn:
        return CudaProvider(origin)
    limits = _CudnnLimits(cuda, None, frozenset(), request.cudnn, tuple(machines))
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
    """Choose a cuDNN release that meets ``limits``, and return a ``CudaProvider`` that adds it.

    ``origin`` says where the CUDA libraries come from, and so whether cuDNN must be a wheel or a
    conda package. A wheel published by the date ``as_of`` is preferred. Return None if no release
    is suitable.
    """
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

    # The user's base image must provide cuDNN, and any of these releases will do. So record only
    # their common series (7.6) or, if they have several, the newest major version (7).
    series = {version_series(release.cudnn) for release in releases}
    common = series.pop() if len(series) == 1 else str(parse_version(releases[-1].cudnn).major)
    return CudaProvider("base", common, adds_cudnn=True)


@cache
def _list_cudnn_releases(cuda: str, matrix: Matrix) -> list[CudnnRelease]:
    """Return the cuDNN releases for a CUDA series, oldest first."""
    releases = [release for release in matrix.cudnn if is_in_series(cuda, release.cuda)]
    return sorted(releases, key=lambda release: parse_version(release.cudnn))
