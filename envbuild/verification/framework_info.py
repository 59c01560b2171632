"""Define what verification knows about an installed framework, and read its import report.

The import report is what a probe saw when it imported the framework: its version, the libraries
that it loaded, and any errors.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from packaging.version import InvalidVersion

from envbuild.matrix.schema import Build, Framework
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import is_in_series, parse_version
from envbuild.model.gpu_binary import GpuBinary
from envbuild.model.lock import Lock
from envbuild.model.stack import find_stack_parts
from envbuild.verification.observations import Observations


class FrameworkInfo(NamedTuple):
    """An installed release of a framework, and its rows in the compatibility matrix."""

    framework: Framework
    build: Build | None
    """The matching build in the compatibility matrix, or None if there is no such build."""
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
        """Which of ``cuda`` and ``cudnn`` are shipped inside the framework's own wheel."""
        return self.build.bundled if self.build else ()


class LoadedLibrary(Struct, frozen=True):
    """An NVIDIA library that a framework loads."""

    name: str
    package: str
    own: str | None
    """The path at which ``package`` installed the library.

    None if the library comes from the user's base image, or if there is no lock.
    """
    version: str | None = None
    loaded: tuple[str, ...] = ()
    """The path of each copy of the library that was actually loaded."""
    bundled: bool = False
    """Whether ``package`` has more than this library, so that their versions need not be equal."""
    error: str | None = None
    cuda: str | None = None
    """The major CUDA release that the library was built for. Set only for cuDNN."""


class CudnnPart(Struct, frozen=True):
    """One of the sub-libraries that cuDNN opens on first use."""

    soname: str
    path: str | None
    """The file that the dynamic loader would open, or None if it finds no file."""
    optional: bool = False
    unmet: tuple[str, ...] = ()
    """The dynamic loader's errors about the libraries that this sub-library needs."""
    stray: bool = False
    """Whether the file that was found belongs to another installation of cuDNN."""


class ImportReport(Struct):
    """What the probe named ``FRAMEWORK import`` found when it imported a framework."""

    version: str
    libraries: list[LoadedLibrary]
    cpu_only: bool = False
    cuda: str | None = None
    """The CUDA that the framework says it was built for."""
    cudnn: str | None = None
    """The cuDNN that the framework says it uses."""
    stubbed: bool = False
    """Whether a stub of libcuda was loaded for the import, because there was no driver."""
    plugins: tuple[str, ...] = ()
    sonames: tuple[str, ...] = ()
    """The libraries that the framework opens only when it uses a GPU, such as ``libcudnn.so.9``.

    The framework opens these by name. Its own GPU-only libraries are listed in ``plugins`` instead,
    as glob patterns.
    """
    unmet: tuple[str, ...] = ()
    """The dynamic loader's errors about the libraries that the framework needs on a GPU."""
    lacking: tuple[str, ...] = ()
    """The dynamic loader's errors about libraries that only some framework functions need."""
    faults: tuple[str, ...] = ()
    """Messages about problems, other than missing libraries, that stop the framework using a GPU.

    An example is a JAX plugin whose version does not match jaxlib's.
    """
    built_with_cudnn: str | None = None
    cudnn_parts: tuple[CudnnPart, ...] = ()
    binaries: tuple[GpuBinary, ...] = ()
    """The loaded libraries that contain GPU code."""
    compiled_for: tuple[str, ...] = ()
    """The GPU architectures that the framework says it was compiled for, such as ``sm_80``.

    Its binaries may contain more, because NVIDIA's static libraries are linked into them.
    """
    numpy_error: str | None = None
    numpy_complained: bool = False
    """Whether the import printed a warning that a module was compiled for another NumPy version."""
    advice: str | None = None
    """An extra step that the user's program must take for the framework to find CUDA.

    An example is calling ``onnxruntime.preload_dlls()``. The probe has taken that step itself.
    """

    @property
    def cudnn_in_use(self) -> str | None:
        """The cuDNN version that the framework reports, or else the loaded libcudnn's version."""
        loaded = (library.version for library in self.libraries if library.name == "cudnn")
        return self.cudnn or next(loaded, None)


def read_import_report(framework_name: str, observations: Observations) -> ImportReport | None:
    """Return what a framework's import probe reported, or None if it does not import."""
    result = observations[f"{framework_name} import"]
    return result.parse_facts(ImportReport) if result.status == "passed" else None


def has_conda_framework(lock: Lock) -> bool:
    """Return whether a lock's frameworks are conda packages, and not wheels."""
    return any(package.layer == "framework" for package in lock.conda)


def framework_info_from_lock(lock: Lock, framework: Framework, matrix: Matrix) -> FrameworkInfo:
    """Describe the release of a framework that a lock contains.

    A release may have several builds in the compatibility matrix. The build whose package name and
    index match the lock is chosen. Those builds are wheels, so a framework from conda has none.
    """
    release = lock.stack.frameworks[framework.name]
    if has_conda_framework(lock):
        # conda's build of a release has the same files as its wheels, but other kernels.
        same_release = (each for each in framework.builds if versions_agree(each.version, release))
        essential = get_essential_patterns(framework, next(same_release, None))
        return FrameworkInfo(framework, None, release, lock.stack.cuda, essential)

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
    essential = get_essential_patterns(framework, locked_build)
    return FrameworkInfo(framework, locked_build, release, lock.stack.cuda, essential)


def select_framework_packages(framework: Framework, packages: Iterable[str]) -> list[str]:
    """Return those of ``packages`` that belong to a framework, shortest name first.

    Variants such as ``tensorflow-cpu`` count, even if the compatibility matrix does not list them.
    """
    names = "|".join((framework.name, *framework.aliases))
    suffixes = r"lib|-(cpu|gpu|nightly|cu[0-9].*|cuda.*)"
    pattern = f"({names})({suffixes})?"
    return sorted((package for package in packages if re.fullmatch(pattern, package)), key=len)


def get_essential_patterns(framework: Framework, build: Build | None) -> tuple[str, ...]:
    """Return glob patterns for the binaries that must have kernels for every target GPU.

    These are the build's patterns if it has any, and otherwise the framework's default patterns.
    """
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
