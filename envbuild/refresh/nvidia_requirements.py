"""Derive a matrix row's CUDA and cuDNN fields from a wheel's dependencies on NVIDIA's wheels."""

import re
from collections.abc import Mapping
from typing import Any

from packaging.requirements import Requirement

from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import is_in_series, parse_version, version_series
from envbuild.refresh.wheel_members import NoRowError


def derive_cuda_fields(
    requirements: Mapping[str, Requirement], built_with: str | None, matrix: Matrix
) -> dict[str, Any]:
    """Derive a matrix row's CUDA and cuDNN fields from a wheel's requirements.

    The keys are ``cuda``, ``pins_cuda``, and either ``cudnn`` or ``cudnn_range``. ``built_with`` is
    the CUDA version that the wheel was compiled with, if known.
    """
    runtime = _find_requirement(requirements, r"nvidia-cuda-runtime(-cu\d+)?")
    minimum = _minimum_version(runtime) if runtime else None
    if not runtime or not minimum:
        raise NoRowError("its METADATA does not say which CUDA it needs")
    first = max(version_series(minimum), version_series(built_with or minimum), key=parse_version)
    major = str(parse_version(first).major)
    last = first
    for cuda in matrix.toolkits:
        is_later_minor = is_in_series(cuda, major) and parse_version(cuda) > parse_version(first)
        if is_later_minor and runtime.specifier.contains(cuda):
            last = cuda
    fields = {"cuda": (first, last), "pins_cuda": _pinned_version(runtime) is not None}
    return fields | derive_cudnn_field(requirements)


def derive_cudnn_field(requirements: Mapping[str, Requirement]) -> dict[str, Any]:
    """Return ``{"cudnn": ...}`` if a wheel pins cuDNN exactly, or else ``{"cudnn_range": ...}``."""
    cudnn = _find_requirement(requirements, r"nvidia-cudnn(-cu\d+)?")
    minimum = _minimum_version(cudnn) if cudnn else None
    if not cudnn or not minimum:
        raise NoRowError("its METADATA does not say which cuDNN it needs")
    pinned = _pinned_version(cudnn)
    if pinned:
        return {"cudnn": pinned}
    # The range always ends before the next major version, which has a different soname.
    next_major = parse_version(minimum).major + 1
    tighter_limits = []
    for clause in cudnn.specifier:
        is_limit = clause.operator in ("<", "<=", "!=")
        if is_limit and parse_version(clause.version.removesuffix(".*")).major < next_major:
            tighter_limits.append(str(clause))
    clauses = [f">={minimum.removesuffix('.0')}", f"<{next_major}", *sorted(tighter_limits)]
    return {"cudnn_range": ",".join(clauses)}


def _find_requirement(
    requirements: Mapping[str, Requirement], name_pattern: str
) -> Requirement | None:
    for name, requirement in requirements.items():
        if re.fullmatch(name_pattern, name):
            return requirement
    return None


def _pinned_version(requirement: Requirement) -> str | None:
    for clause in requirement.specifier:
        if clause.operator == "==" and "*" not in clause.version:
            return clause.version
    return None


def _minimum_version(requirement: Requirement) -> str | None:
    lower_bounds = [
        clause.version.removesuffix(".*")
        for clause in requirement.specifier
        if clause.operator in ("==", "~=", ">=")
    ]
    return max(lower_bounds, key=parse_version, default=None)
