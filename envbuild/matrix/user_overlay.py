"""The overlay: rows that ``envbuild refresh`` derived from wheels, kept in the user's cache.

docs/guides/new-releases.md describes the file.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field, structs
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuild.matrix.schema import Build, CudnnRelease, Release
from envbuild.matrix.versions import parse_version
from envbuild.util.errors import UnavailableError
from envbuild.util.paths import cache_dir


class CompanionPairing(Struct, frozen=True, forbid_unknown_fields=True):
    """More releases of a companion package, for the default index's build of one release."""

    version: Release
    """The release of the framework."""
    companion: str
    releases: tuple[Release, ...]


class FrameworkAdditions(Struct, frozen=True, forbid_unknown_fields=True):
    """What the overlay adds to one framework."""

    builds: tuple[Build, ...] = ()
    pairings: tuple[CompanionPairing, ...] = ()


class Overlay(Struct, frozen=True, forbid_unknown_fields=True):
    """Rows to add to the matrix that ships with envbuild."""

    schema: Literal[1]
    frameworks: dict[str, FrameworkAdditions] = field(default_factory=dict)
    cudnn: tuple[CudnnRelease, ...] = ()


EMPTY_OVERLAY = Overlay(1)


def overlay_path() -> Path:
    """Return the path of the user's overlay file, which may not exist."""
    return cache_dir() / "matrix-overlay.json"


def read_overlay() -> Overlay:
    """Return the user's overlay, or an empty one if it is missing, damaged or of another format."""
    try:
        overlay = msgspec.json.decode(overlay_path().read_bytes(), type=Overlay)
        for additions in overlay.frameworks.values():
            _check_requirement_syntax(additions)
    except (OSError, UnavailableError, ValueError, msgspec.MsgspecError, RecursionError):
        return EMPTY_OVERLAY
    return overlay


def add_paired_companions(build: Build, pairings: Iterable[CompanionPairing]) -> Build:
    """Return the build with the companion releases that these pairings list for it."""
    if build.index != "default":
        return build
    for pairing in pairings:
        if pairing.version != build.version or not pairing.releases:
            continue
        releases = {*pairing.releases, *build.companions.get(pairing.companion, ())}
        newest_first = tuple(sorted(releases, key=parse_version, reverse=True))
        companions = build.companions | {pairing.companion: newest_first}
        build = structs.replace(build, companions=companions)
    return build


def _check_requirement_syntax(additions: FrameworkAdditions) -> None:
    """Raise ``ValueError`` for text that the schema accepts but the resolver could not parse."""
    requirements = [pairing.companion for pairing in additions.pairings]
    for build in additions.builds:
        SpecifierSet(build.cudnn_range or "")
        requirements.append(f"{build.package}[{build.extra or ''}]")
        requirements += [*build.caps, *build.requires, *build.companions]
    for requirement in requirements:
        Requirement(requirement)
