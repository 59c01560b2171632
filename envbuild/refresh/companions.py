"""Which releases of torchvision and torchaudio go with which of torch."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from envbuild.matrix.schema import Build
from envbuild.matrix.tables import Pairing
from envbuild.matrix.versions import in_series, version
from envbuild.refresh.new_releases import Release, releases
from envbuild.refresh.rows import Survey
from envbuild.refresh.wheel_members import NoRowError, Wheel

# Where torchvision and torchaudio compare their CUDA with torch's, on import.
_IMPORT_CHECKS = ("extension.py", "_extension/utils.py")
# The releases that compare only the major say "different CUDA major versions" instead.
_MINOR_CHECK = "compiled with different CUDA versions"


class _Companion(NamedTuple):
    release: str
    torch: SpecifierSet
    cuda: str | None
    """The CUDA that its torch must have: a major release such as 13, or a series such as 13.0."""


def pairings(survey: Survey, known: Sequence[Build], new: Sequence[Build]) -> Iterator[Pairing]:
    """Each build, known or new, with the releases that suit it and that its row lacks."""
    newest = sorted(known, key=lambda build: version(build.version), reverse=True)
    for name in dict.fromkeys(name for build in newest for name in build.companions):
        lists = [build.companions[name] for build in newest if name in build.companions]
        seen = {release for listed in lists for release in listed}
        top = max(map(version, seen))
        # A known release can suit a new torch only if it suits the newest known one.
        found = [
            companion
            for release in reversed(releases(survey.wheels.index, name))
            if release.version > top or (new and str(release.version) in lists[0])
            if (companion := _read(release, survey, seen))
        ]
        for build in [*new, *known]:
            others = found if build in new else [c for c in found if c.release not in seen]
            if suited := tuple(c.release for c in others if _suits(c, build)):
                yield Pairing(build.version, name, suited)
            elif build in new:
                survey.notes.append(f"No release of {name} goes with torch {build.version} yet.")


def _read(release: Release, survey: Survey, seen: set[str]) -> _Companion | None:
    try:
        with survey.wheels.open(release) as wheel:
            torch = wheel.requires().get("torch")
            cuda = _required_cuda(wheel, release.package)
        if not (torch and torch.specifier) and str(release.version) not in seen:
            raise NoRowError("its METADATA does not say which torch it needs")
    except NoRowError as error:
        survey.notes.append(f"{release} is left out: {error}.")
        return None
    allowed = torch.specifier if torch else SpecifierSet()
    return _Companion(str(release.version), allowed, cuda)


def _required_cuda(wheel: Wheel, package: str) -> str | None:
    """Its libraries need the CUDA major that they were built with. Some also check the minor."""
    variant = re.search(r"\+cu(\d+)(\d)\b", wheel.text(f"{package}/version.py"))
    if variant is None:
        return None
    major, minor = variant.groups()
    checks_minor = any(_MINOR_CHECK in wheel.text(f"{package}/{path}") for path in _IMPORT_CHECKS)
    return f"{major}.{minor}" if checks_minor else major


def _suits(companion: _Companion, build: Build) -> bool:
    return in_series(build.cuda[0], companion.cuda) and build.version in companion.torch
