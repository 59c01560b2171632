"""A framework that is being verified, and what its import probe reports."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from packaging.version import InvalidVersion

from envbuild.matrix.schema import Build, Framework
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import is_in_series, parse_version
from envbuild.model.lock import Lock
from envbuild.model.stack import find_stack_parts
from envbuild.verification.audit.device_code import GpuBinary
from envbuild.verification.observations import Observations


class FrameworkInfo(NamedTuple):
    """An installed release of a framework, and its rows in the compatibility matrix."""

    framework: Framework
    build: Build | None
    """None for a release that the matrix lacks."""
    version: str
    cuda: str | None
    essential: tuple[str, ...]
    """Glob patterns for the binaries that must have kernels for every target."""

    @property
    def name(self) -> str:
        """The framework's name in the matrix, such as ``torch``."""
        return self.framework.name

    @property
    def bundled(self) -> tuple[str, ...]:
        """Which of ``cuda`` and ``cudnn`` are inside the framework's own wheel."""
        return self.build.bundled if self.build else ()


class LoadedLibrary(Struct, frozen=True):
    """An NVIDIA library that a framework loads."""

    name: str
    package: str
    own: str | None
    """The path of the package's copy. None for a library from the user's base image."""
    version: str | None = None
    loaded: tuple[str, ...] = ()
    """The paths from which it was actually loaded."""
    bundled: bool = False
    """Whether it is only a part of its package, so that the two versions are unrelated."""
    error: str | None = None
    cuda: str | None = None
    """For cuDNN, the major CUDA release that it was built for."""


class CudnnPart(Struct, frozen=True):
    """One of the sub-libraries that cuDNN opens on first use."""

    soname: str
    path: str | None
    """None if it was not found."""
    optional: bool = False
    unmet: tuple[str, ...] = ()
    """The loader's errors about its own dependencies."""
    stray: bool = False
    """Whether the file that was found belongs to another installation of cuDNN."""


class ImportReport(Struct):
    """The facts of the job ``FRAMEWORK import``."""

    version: str
    libraries: list[LoadedLibrary]
    cpu_only: bool = False
    cuda: str | None = None
    """The CUDA that the framework says it was built for."""
    cudnn: str | None = None
    """The cuDNN that the framework says it uses."""
    stubbed: bool = False
    """Whether the import needed a stub in place of the driver."""
    plugins: tuple[str, ...] = ()
    sonames: tuple[str, ...] = ()
    """Together with ``plugins``, the libraries that it loads only on a GPU."""
    unmet: tuple[str, ...] = ()
    """The loader's errors about those libraries."""
    lacking: tuple[str, ...] = ()
    """The loader's errors about libraries that only some of its functions need."""
    faults: tuple[str, ...] = ()
    """Anything else that would stop it on a GPU."""
    built_with_cudnn: str | None = None
    cudnn_parts: tuple[CudnnPart, ...] = ()
    binaries: tuple[GpuBinary, ...] = ()
    """The loaded libraries that contain device code."""
    compiled_for: tuple[str, ...] = ()
    """The architectures of its own code. NVIDIA's static libraries in a binary may have more."""
    numpy_error: str | None = None
    numpy_complained: bool = False
    """Whether the import printed that some module was compiled for another NumPy."""
    advice: str | None = None
    """What a program must do, as the probe did, for the framework to find its libraries."""

    @property
    def cudnn_in_use(self) -> str | None:
        """The cuDNN version that the framework reports, or else that of the loaded library."""
        loaded = (library.version for library in self.libraries if library.name == "cudnn")
        return self.cudnn or next(loaded, None)


def read_import_report(framework_name: str, observations: Observations) -> ImportReport | None:
    """Return what a framework's import probe reported, or None if it does not import."""
    result = observations[f"{framework_name} import"]
    return result.parse_facts(ImportReport) if result.status == "passed" else None


def framework_info_from_lock(lock: Lock, framework: Framework, matrix: Matrix) -> FrameworkInfo:
    """Return the locked release of a framework, with the build that the lock's files belong to."""
    locked_packages = {distribution.name for distribution in lock.distributions}
    index = "vendor" if lock.vendor_variant else "default"
    # A release may have several builds for one CUDA.
    builds = [
        part.build
        for part in find_stack_parts(lock.stack, matrix)
        if part.framework.name == framework.name
    ]
    locked_build = max(
        builds,
        key=lambda build: (build.package in locked_packages, build.index == index),
        default=None,
    )
    release = lock.stack.frameworks[framework.name]
    essential = get_essential_patterns(framework, locked_build)
    return FrameworkInfo(framework, locked_build, release, lock.stack.cuda, essential)


def select_framework_packages(framework: Framework, packages: Iterable[str]) -> list[str]:
    """Return the packages that belong to a framework, shortest name first.

    This includes names that the matrix lacks, such as tensorflow-cpu.
    """
    names = "|".join((framework.name, *framework.aliases))
    suffixes = r"lib|-(cpu|gpu|nightly|cu[0-9].*|cuda.*)"
    pattern = f"({names})({suffixes})?"
    return sorted((package for package in packages if re.fullmatch(pattern, package)), key=len)


def get_essential_patterns(framework: Framework, build: Build | None) -> tuple[str, ...]:
    """Return a build's patterns for its essential binaries, or else the framework's."""
    if build and build.essential:
        return build.essential
    return framework.essential


def versions_agree(actual: str, expected: str) -> bool:
    """Return whether two versions are equal in the parts that both have, like 12.6 and 12.6.77."""
    # MATLAB's releases, such as R2024b, are not PEP 440 versions.
    if expected.startswith("R"):
        return actual == expected
    try:
        return is_in_series(
            parse_version(actual).base_version, parse_version(expected).base_version
        )
    except InvalidVersion:
        return False
