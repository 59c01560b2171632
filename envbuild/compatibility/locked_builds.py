"""Recognise the framework builds that another tool's lock has, so that they can be preferred."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from envbuild.matrix.schema import matches_patterns
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import version_series
from envbuild.model.request import Request
from envbuild.model.stack import StackPart

_CUDA_RUNTIME_WHEEL = re.compile(r"nvidia-cuda-runtime(-cu[0-9]+)?")


class LockedBuilds(NamedTuple):
    """What a lock's versions say about the builds that it was made with."""

    versions: dict[str, set[Version]]
    cuda_series: set[str]
    """The series of the CUDA runtime wheels in the lock."""

    def has_builds(self, parts: Sequence[StackPart], cuda: str | None) -> bool:
        """Return whether these framework builds, on this CUDA series, are those of the lock."""
        majors = {series.partition(".")[0] for series in self.cuda_series}
        if not self.versions or (majors and (cuda or "").partition(".")[0] not in majors):
            return False
        for _, build in parts:
            labels = {version.local for version in self.versions.get(build.package, ())}
            is_default_build = None in labels and build.index != "vendor"
            if not (is_default_build or (build.variant and build.variant in labels)):
                return False
        return True


@cache
def find_locked_builds(pins: tuple[str, ...]) -> LockedBuilds:
    """Read the ``pins`` of a request. The result is shared, so it must not be modified."""
    versions: dict[str, set[Version]] = {}
    cuda_series = set()
    for pin in map(Requirement, pins):
        version = pinned_version(pin)
        if version:
            versions.setdefault(pin.name, set()).add(version)
            if _CUDA_RUNTIME_WHEEL.fullmatch(pin.name):
                cuda_series.add(version_series(str(version)))
    return LockedBuilds(versions, cuda_series)


def pinned_version(pin: Requirement) -> Version | None:
    """Return the version in one of a request's ``pins``. A package to upgrade has none."""
    return next((Version(clause.version) for clause in pin.specifier), None)


def repeats_pin(override: Requirement, request: Request) -> bool:
    """Return whether an override only asks for the release that another tool's lock has."""
    versions = find_locked_builds(request.pins).versions.get(override.name, ())
    spellings = {f"=={text}" for version in versions for text in (version, version.public)}
    return override.marker is None and str(override.specifier) in spellings


def is_framework_library(name: str, frameworks: Collection[str], matrix: Matrix) -> bool:
    """Return whether the build of one of these frameworks decides a package's version.

    Examples are NVIDIA's libraries and Triton.
    """
    return bool(frameworks) and any(
        row.action == "drop"
        and (row.framework is None or row.framework in frameworks)
        and matches_patterns(name, row.packages)
        for row in matrix.followers
    )
