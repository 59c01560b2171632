"""An environment's frameworks: which builds they are, and which stand in for those out of reach."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from packaging.version import Version

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.resolver import ranked
from envbuild.locking.from_env.installed_packages import Installed
from envbuild.locking.from_env.interpreter import Folder
from envbuild.locking.from_env.matching_files import Match
from envbuild.locking.solvers.query import ConflictError, Found, IndexUnreachableError
from envbuild.locking.solvers.solver import Solver
from envbuild.locking.stack_requirements import inputs_for
from envbuild.matrix.schema import Build, Framework
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import series, version
from envbuild.model.request import Request
from envbuild.model.stack import Part, Stack, cuda_series
from envbuild.model.target import Target


class StandIn(NamedTuple):
    """A build that the sources have, with all that it needs."""

    candidate: Candidate
    files: dict[str, Found]
    variant: str | None

    @property
    def part(self) -> Part:
        return self.candidate.parts[0]


class Present(NamedTuple):
    """A framework in the image."""

    framework: Framework
    package: str
    release: str
    builds: list[Build]
    """The matrix's rows that it may be."""


def needs_stand_in(package: Installed, match: Match, cuda: str | None, foreign: bool) -> bool:
    """Whether it is a framework whose published wheel needs other packages than it does here.

    ``cuda`` is conda's.
    """
    framework = GLOBAL.framework_named(package.name)
    if framework is None or package.version is None or package.origin:
        return False
    if package.conda and cuda and "cpu" not in package.conda.build:
        return True
    same = match.found and Version(match.found.version) == package.version
    return not framework.toolkit and bool(package.conda or foreign or not same)


def stand_in(
    package: Installed,
    companions: Sequence[str],
    cuda: str | None,
    python: str,
    solver: Solver,
) -> StandIn | None:
    """The same release: for this CUDA if that is within reach, and else for the nearest."""
    assert package.version
    wanted = f"{package.name}=={package.version.base_version}"
    for candidate in _candidates(wanted, cuda, python, solver.sources.vendor_allowed):
        # With the companions' own releases, if they go with it.
        for named in dict.fromkeys([(wanted, *companions), (wanted,)]):
            inputs = inputs_for(candidate, Request(named), python)
            with suppress(ConflictError):
                try:
                    return StandIn(
                        candidate, solver.compile(inputs.query()), inputs.framework.variant
                    )
                except IndexUnreachableError:
                    if not candidate.from_vendor:
                        raise
                    break
    return None


def _candidates(wanted: str, cuda: str | None, python: str, vendor: bool) -> list[Candidate]:
    requests = [Request((wanted,), python=python, cuda=pin) for pin in dict.fromkeys([cuda, None])]
    found = [c for each in requests for c in ranked(each, Target(), vendor=vendor)]
    series_known = list(GLOBAL.toolkits)

    def distance(candidate: Candidate) -> tuple[bool, bool, int]:
        if cuda not in series_known or not candidate.cuda:
            return candidate.needs_base, False, 0
        steps = abs(series_known.index(cuda) - series_known.index(candidate.cuda))
        return candidate.needs_base, version(cuda).major != version(candidate.cuda).major, steps

    return sorted(found, key=distance)


def cuda_of_variant(release: Version | None) -> str | None:
    """``12.6`` for ``2.7.1+cu126``."""
    digits = ((release and release.local) or "").removeprefix("cu")
    return f"{digits[:-1]}.{digits[-1]}" if digits.isdecimal() and len(digits) > 1 else None


def present(files: Mapping[str, Found], folders: Sequence[Folder]) -> Iterator[Present]:
    """The frameworks' GPU builds. Any other build of one is a package like the rest."""
    for framework in GLOBAL.frameworks.values():
        # tensorflow-gpu before tensorflow, which may be a CPU build beside it.
        for name in sorted(framework.packages & files.keys(), key=len, reverse=True):
            release = Version(files[name].version)
            named = [b for b in framework.builds if version(b.version) == Version(release.public)]
            # Some releases were published under two names, and the matrix has one of them.
            rows = [b for b in named if b.package == name] or named * (name in framework.aliases)
            builds = [build for build in rows if _is_variant(build, release.local)]
            if (builds or not (named or release.local)) and _has_kernels(
                framework, builds, folders
            ):
                yield Present(
                    framework, name, builds[0].version if builds else str(release), builds
                )
                break


def _is_variant(build: Build, local: str | None) -> bool:
    return build.variant == local if local else build.index == "default"


def _has_kernels(framework: Framework, builds: Sequence[Build], folders: Sequence[Folder]) -> bool:
    """JAX's come only with an extra. A stand-in is in no folder, and has them."""
    if not (folders and any(build.extra for build in builds or framework.builds)):
        return True
    patterns = {*framework.essential, *(p for build in builds for p in build.essential)}
    return any(any(folder.path.glob(pattern)) for folder in folders for pattern in patterns)


def stack_of(
    frameworks: Sequence[Present], libraries: Mapping[str, str], python: str
) -> tuple[Stack, list[Part]]:
    """``libraries`` has the versions of the wheels, and of the toolkit's conda packages."""
    options = [[Part(each.framework, build) for build in each.builds] for each in frameworks]
    every = [part for parts in options for part in parts]
    own = [part.build.cuda[0] for part in every if part.brings_cuda]
    runtimes = runtimes_in(libraries)
    suited = [cuda for cuda in runtimes if any(cuda in cuda_series(part) for part in every)]
    cuda = next(iter([*own, *suited, *runtimes, *(part.build.cuda[0] for part in every)]), None)
    if cuda is None or not frameworks:
        return Stack({}, python, None, None), []
    parts = [max(found, key=lambda p: cuda in cuda_series(p)) for found in options if found]
    bundled = next((b.cudnn for _, b in parts if "cudnn" in b.bundled), None)
    wheel = libraries.get(f"nvidia-cudnn-cu{version(cuda).major}")
    cudnn = bundled or wheel or libraries.get("cudnn")
    releases = {each.framework.name: _numbers(each) for each in frameworks}
    number = cudnn and ".".join(map(str, version(cudnn).release[:3]))
    return Stack(releases, python, cuda, number), parts


def runtimes_in(libraries: Mapping[str, str]) -> list[str]:
    """The CUDA series whose runtime is there."""
    names = ["cudatoolkit", *sorted(n for n in libraries if n.startswith("nvidia-cuda-runtime"))]
    found = (series(libraries[name]) for name in names if name in libraries)
    return [cuda for cuda in found if cuda in GLOBAL.toolkits]


def _numbers(found: Present) -> str:
    """As a stack spells a release."""
    return found.release if found.builds else ".".join(map(str, version(found.release).release))
