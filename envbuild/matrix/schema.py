"""The schemas of the files in ``matrices/``."""

import datetime
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from packaging.version import Version

from envbuild.matrix.causes import Cause
from envbuild.matrix.versions import parse_version

Number = Annotated[str, Meta(pattern=r"^[0-9]+(\.[0-9]+)*\Z")]
Release = Annotated[str, Meta(pattern=r"^([0-9]+(\.[0-9]+)*(\.post[0-9]+)?|R[0-9]{4}[ab])\Z")]
Series = Annotated[str, Meta(pattern=r"^[0-9]+\.[0-9]+\Z")]
Reference = Annotated[str, Meta(min_length=1)]
Kernels = Annotated[str, Meta(pattern=r"^((sm|compute)_[0-9]{2,3}[af]?( |\Z))*\Z")]
Variables = dict[
    Annotated[str, Meta(pattern=r"^[A-Z][A-Z0-9_]{0,60}\Z")],
    Annotated[str, Meta(pattern=r"^[A-Za-z0-9_./:,=@+-]{1,500}\Z")],
]
PlatformName = Literal["linux/amd64", "linux/arm64"]
NvidiaGroup = Literal["wheel", "metapackage", "cudnn", "collectives", "component"]
Patterns = str
"""Shell wildcard patterns, separated by spaces. Package names in them are normalised."""


def matches_patterns(name: str, patterns: Patterns) -> bool:
    """Return whether a name matches any of the patterns in a cell of a table."""
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


class MatrixRow(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The base class of every row in the matrix."""

    source: Reference
    """A reference to the document or the file that states this fact."""


class GpuModel(MatrixRow, frozen=True):
    """A GPU model and its compute capability."""

    name: str
    capability: Series
    kind: Literal["geforce", "workstation", "datacenter", "jetson"]
    platform: PlatformName | None = None
    """Set if the GPU is sold only with one kind of processor, as a Jetson is."""


class Architecture(MatrixRow, frozen=True):
    """A compute capability, and the CUDA series and driver branches that support it."""

    capability: Series
    name: str
    platform: PlatformName | None = None
    first_cuda: Series | None = None
    last_cuda: Series | None = None
    first_driver: int | None = None
    last_driver: int | None = None


class DriverBranch(MatrixRow, frozen=True):
    """A driver branch, such as 535, and the newest CUDA series that it fully supports."""

    branch: int
    max_cuda: Series


class Toolkit(MatrixRow, frozen=True):
    """A CUDA series and the drivers that it needs."""

    cuda: Series
    linux: Number
    """The oldest Linux driver that fully supports this series."""
    wheels: bool
    """Whether NVIDIA's ``cuda-toolkit`` wheel provides this series."""
    windows: Number | None = None
    """The oldest Windows driver that fully supports this series."""
    ptx: Series | None = None
    """The version of the PTX language that its compiler writes."""
    floor_linux: Number | None = None
    """The oldest Linux driver that runs this series by minor-version compatibility."""
    floor_windows: Number | None = None
    conda: bool = False
    """Whether conda-forge's ``cudatoolkit`` package provides this series."""
    released: Annotated[str, Meta(pattern=r"^[0-9]{4}-[0-9]{2}\Z")] | None = None


class ForwardCompatibility(MatrixRow, frozen=True):
    """A newer user-space driver that NVIDIA lets data-centre GPUs run on an older kernel module."""

    cuda: Series
    branches: Annotated[str, Meta(pattern=r"^[0-9]{3}( [0-9]{3})*\Z")]
    """The host's driver branches that it runs on, separated by spaces."""
    conda: bool
    """Whether conda-forge's ``cuda-compat`` package provides it."""


class KnownFault(MatrixRow, frozen=True):
    """Stacks that pass the rules but have failed in practice.

    ``capabilities``, ``versions`` and ``cuda`` are version specifiers, such as ``>=8.0``.
    """

    capabilities: str
    symptom: str
    cause: Cause | None = None
    """None if the stack works for most uses, so that it only gets a warning."""
    framework: str | None = None
    versions: str = ""
    cuda: str = ""


class CudnnRelease(MatrixRow, frozen=True):
    """A cuDNN release for one CUDA version, and the oldest GPU that it supports."""

    cudnn: Number
    cuda: Number
    min_capability: Series
    wheel: datetime.date | None = None
    """The day on which NVIDIA published it as a wheel, if it did."""
    conda: bool = False
    """Whether conda-forge has it."""


class LibraryRole(MatrixRow, frozen=True):
    """Whether a framework can work when one of NVIDIA's libraries has no kernels for the GPU."""

    files: Patterns
    """File names, up to their first dot or dash."""
    role: Literal["essential", "optional"]


class GpuPackage(MatrixRow, frozen=True):
    """A part that a package can work without. Its binaries do not show this."""

    packages: Patterns
    optional: Literal["kernels", "libraries"]
    """Its own kernels, or the CUDA libraries that it opens by name."""


class NvidiaPackages(MatrixRow, frozen=True):
    """A group of NVIDIA's packages. ``nvidia/packages.py`` says what each group means."""

    group: NvidiaGroup
    packages: Patterns


class PythonSeries(MatrixRow, frozen=True):
    """A Python series that an image can have, and the day of its first release."""

    python: Series
    released: datetime.date


class UnsupportedFrameworks(MatrixRow, frozen=True):
    """GPU frameworks that no file in ``frameworks/`` describes."""

    packages: Patterns


class OtherHardware(MatrixRow, frozen=True):
    """How a request asks for hardware that is not NVIDIA's."""

    hardware: str
    packages: Patterns
    """The builds and plugins for that hardware."""
    extras: Patterns = ""
    """The extras that ask for that hardware, on any package."""
    framework_extras: Patterns = ""
    """The extras that ask for it only when they are on a framework."""
    builds: Patterns = ""
    """Local versions, such as the ``rocm6.2`` of ``2.5.1+rocm6.2``. Indexes are named the same."""


class DependentPins(MatrixRow, frozen=True):
    """Packages whose pins are valid for only one release of a framework."""

    packages: Patterns
    action: Literal["drop", "unpin"]
    """What happens to such a pin when the framework is overridden."""
    framework: str | None = None
    """None means any framework."""


class PackageNaming(MatrixRow, frozen=True):
    """Names in users' files that are not simply packages on the Python index."""

    packages: Patterns
    kind: Literal["cuda", "renamed", "stub", "program", "python", "library", "system"]
    becomes: str | None = None
    """The name to use instead."""


class VendorPage(MatrixRow, frozen=True):
    """A vendor's own index or page of links."""

    places: Patterns
    """URLs without their scheme."""


class Build(MatrixRow, frozen=True):
    """One release of a framework, compiled one way.

    docs/development/adding-a-framework.md describes the fields.
    """

    version: Release
    cuda: tuple[Series, Series]
    python: tuple[Series, Series]
    released: datetime.date
    package: str = ""
    kernels: Kernels = ""
    min_capability: Series | None = None
    max_capability: Series | None = None
    variant: str | None = None
    extra: str | None = None
    index: Literal["default", "vendor"] = "default"
    image: str | None = None
    pins_cuda: bool = False
    bundled: tuple[Literal["cuda", "cudnn"], ...] = ()
    cudnn: Number | None = None
    cudnn_range: str | None = None
    links_driver: bool = False
    links_nccl: bool = False
    essential: tuple[str, ...] = ()
    python_preferred: Series | None = None
    requires: tuple[str, ...] = ()
    conda: tuple[str, ...] = ()
    caps: tuple[str, ...] = ()
    variables: Variables = field(default_factory=dict)
    companions: dict[str, tuple[Release, ...]] = field(default_factory=dict)
    companions_without_variant: tuple[str, ...] = ()

    def companion_version(self, name: str, release: str) -> str:
        """Return the full version of a companion's release for this build: ``0.22.1+cu126``."""
        if self.index == "vendor" and name not in self.companions_without_variant:
            return f"{release}+{self.variant}"
        return release


def build_sort_key(build: Build) -> tuple[Version, Version]:
    """Return the key that orders builds in framework files and listings, highest first."""
    return parse_version(build.version), parse_version(build.cuda[0])


class FrameworkWorkloads(Struct, frozen=True, forbid_unknown_fields=True):
    """The smoke tests that an image with the framework must pass."""

    mandatory: Annotated[tuple[str, ...], Meta(min_length=1)]
    mandatory_on_gpu: tuple[str, ...] = ()


class Framework(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    """A GPU framework and its known builds.

    docs/development/adding-a-framework.md describes the fields.
    """

    schema: Literal[1]
    name: str
    module: str
    essential: tuple[str, ...]
    workloads: FrameworkWorkloads
    builds: Annotated[tuple[Build, ...], Meta(min_length=1)]
    aliases: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    toolkit: dict[str, str] = field(default_factory=dict)
    compiles_at_run_time: bool = False
    other_minors: Literal["newer", "any"] | None = None
    """Which other series of the same major CUDA version a build also runs on."""
    cpu_mode: bool = True
    cudnn_optional: bool = False
    licence_variable: str | None = None
    settings: tuple[str, ...] = ()
    """The environment variables that configure it, with shell wildcards."""
    optional_c: tuple[str, ...] = ()
    variables_with: dict[str, Variables] = field(default_factory=dict)
    refreshable: bool = False
    """Whether ``envbuild refresh`` can derive rows for new releases from their wheels."""
    refresh_companions: bool = False
    """Whether ``envbuild refresh`` also matches its companions' new releases to its builds."""

    @cached_property
    def packages(self) -> set[str]:
        """The names of the packages that contain this framework."""
        return {build.package for build in self.builds if build.package}

    @cached_property
    def companions(self) -> set[str]:
        """The names of the packages that are released together with it, such as torchvision."""
        return {name for build in self.builds for name in build.companions}
