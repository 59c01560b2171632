"""A framework that is to be checked, and what it says of itself."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from packaging.version import InvalidVersion

from envbuild.matrix.schema import Build, Framework
from envbuild.matrix.tables import GLOBAL, Matrix
from envbuild.matrix.versions import in_series, version
from envbuild.model.lock import Lock
from envbuild.model.stack import parts_of
from envbuild.verification.audit.device_code import Binary
from envbuild.verification.observations import Observations


class Subject(NamedTuple):
    framework: Framework
    build: Build | None
    """There is none for a release that the matrix lacks."""
    version: str
    cuda: str | None
    essential: tuple[str, ...]
    """Patterns for the binaries that must have kernels for every target."""

    @property
    def name(self) -> str:
        return self.framework.name

    @property
    def bundled(self) -> tuple[str, ...]:
        return self.build.bundled if self.build else ()


def framework_info_from_lock(lock: Lock, framework: Framework, matrix: Matrix = GLOBAL) -> Subject:
    """A release may have several builds for one CUDA, so the lock's files decide."""
    names = {distribution.name for distribution in lock.distributions}
    index = "vendor" if lock.vendor_variant else "default"
    builds = [part.build for part in parts_of(lock.stack) if part.framework.name == framework.name]
    best = max(builds, key=lambda b: (b.package in names, b.index == index), default=None)
    release = lock.stack.frameworks[framework.name]
    return Subject(framework, best, release, lock.stack.cuda, essential_of(framework, best))


def packages_of(framework: Framework, installed: Iterable[str]) -> list[str]:
    """Its packages, also under names that the matrix lacks, such as tensorflow-cpu."""
    names = "|".join((framework.name, *framework.aliases))
    kinds = r"lib|-(cpu|gpu|nightly|cu[0-9].*|cuda.*)"
    return sorted(
        (name for name in installed if re.fullmatch(f"({names})({kinds})?", name)), key=len
    )


def essential_of(framework: Framework, build: Build | None) -> tuple[str, ...]:
    return (build.essential if build else ()) or framework.essential


class Library(Struct, frozen=True):
    name: str
    package: str
    own: str | None
    """The package's file. One from the user's base has none."""
    version: str | None = None
    loaded: tuple[str, ...] = ()
    bundled: bool = False
    """Whether its version is not its package's."""
    error: str | None = None
    cuda: str | None = None
    """The major CUDA release that a cuDNN was built for."""


class CudnnPart(Struct, frozen=True):
    soname: str
    path: str | None
    optional: bool = False
    unmet: tuple[str, ...] = ()
    stray: bool = False


class Description(Struct):
    version: str
    libraries: list[Library]
    cpu_only: bool = False
    cuda: str | None = None
    cudnn: str | None = None
    stubbed: bool = False
    plugins: tuple[str, ...] = ()
    sonames: tuple[str, ...] = ()
    """With ``plugins``, what it loads only on a GPU."""
    unmet: tuple[str, ...] = ()
    """The loader's complaints about those."""
    lacking: tuple[str, ...] = ()
    """The same for libraries that only some of its functions need."""
    faults: tuple[str, ...] = ()
    """Whatever else would stop it on a GPU."""
    built_with_cudnn: str | None = None
    cudnn_parts: tuple[CudnnPart, ...] = ()
    binaries: tuple[Binary, ...] = ()
    """Those with device code among the libraries that it loads."""
    compiled_for: tuple[str, ...] = ()
    """Its own targets, which NVIDIA's static libraries in the same file may exceed."""
    numpy_error: str | None = None
    numpy_complained: bool = False
    """Whether its import printed that some module was compiled for another NumPy."""
    advice: str | None = None
    """What a program must do, as the checks did, for the framework to find its libraries."""

    @property
    def cudnn_in_use(self) -> str | None:
        loaded = (library.version for library in self.libraries if library.name == "cudnn")
        return self.cudnn or next(loaded, None)


def agree(found: str, locked: str) -> bool:
    """Whether two versions are the same as far as both go."""
    if locked.startswith("R"):
        return found == locked
    try:
        return in_series(version(found).base_version, version(locked).base_version)
    except InvalidVersion:
        return False


def described(subject: Subject, seen: Observations) -> Description | None:
    """What the framework said of itself, if it imports."""
    result = seen[f"{subject.name} import"]
    return result.facts_as(Description) if result.status == "passed" else None


subject_in = framework_info_from_lock  # ALIAS
