"""Read the overlay: a file in the user's cache with the rows that ``envbuild refresh`` added.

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
    """Extra releases of a companion, such as torchvision, that go with one framework release.

    They apply only to the build on the default index, and not to builds on a vendor's index.
    """

    version: Release
    """The release of the framework."""
    companion: str
    releases: tuple[Release, ...]


class FrameworkAdditions(Struct, frozen=True, forbid_unknown_fields=True):
    """The builds and companion releases that ``envbuild refresh`` added for one framework."""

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
    """Return the build with more releases of its companions, taken from the matching pairings.

    A pairing matches if it names the build's version, and the build is on the default index.
    """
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
