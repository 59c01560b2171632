"""The shape of the files in ``matrices/``. Every row is checked against it as it is read."""

import datetime
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from envbuild.matrix.causes import Cause

Number = Annotated[str, Meta(pattern=r"^[0-9]+(\.[0-9]+)*\Z")]
Release = Annotated[str, Meta(pattern=r"^([0-9]+(\.[0-9]+)*(\.post[0-9]+)?|R[0-9]{4}[ab])\Z")]
Series = Annotated[str, Meta(pattern=r"^[0-9]+\.[0-9]+\Z")]
Source = Annotated[str, Meta(min_length=1)]
Kernels = Annotated[str, Meta(pattern=r"^((sm|compute)_[0-9]{2,3}[af]?( |\Z))*\Z")]
Variables = dict[
    Annotated[str, Meta(pattern=r"^[A-Z][A-Z0-9_]{0,60}\Z")],
    Annotated[str, Meta(pattern=r"^[A-Za-z0-9_./:,=@+-]{1,500}\Z")],
]
PlatformName = Literal["linux/amd64", "linux/arm64"]
NvidiaGroup = Literal["wheel", "metapackage", "cudnn", "collectives", "component"]


class Row(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A fact, and where it is known from."""

    source: Source


class Gpu(Row, frozen=True):
    name: str
    capability: Series
    kind: Literal["geforce", "workstation", "datacenter", "jetson"]
    platform: PlatformName | None = None
    """Set where the GPU only comes with that kind of processor."""


class Architecture(Row, frozen=True):
    capability: Series
    name: str
    platform: PlatformName | None = None
    first_cuda: Series | None = None
    last_cuda: Series | None = None
    first_driver: int | None = None
    last_driver: int | None = None


class DriverBranch(Row, frozen=True):
    branch: int
    max_cuda: Series


class Toolkit(Row, frozen=True):
    """A CUDA series and the drivers that it needs."""

    cuda: Series
    linux: Number
    """The first driver that supports all of it."""
    wheels: bool
    """Whether NVIDIA's ``cuda-toolkit`` package offers it."""
    windows: Number | None = None
    ptx: Series | None = None
    """The version of the PTX language that it writes."""
    floor_linux: Number | None = None
    """The first driver that runs it at all, by minor-version compatibility."""
    floor_windows: Number | None = None
    conda: bool = False
    """Whether conda-forge's ``cudatoolkit`` package offers it."""
    released: Annotated[str, Meta(pattern=r"^[0-9]{4}-[0-9]{2}\Z")] | None = None


class ForwardCompatibility(Row, frozen=True):
    """A newer user-space driver that NVIDIA lets data-centre GPUs run on an older kernel module."""

    cuda: Series
    branches: Annotated[str, Meta(pattern=r"^[0-9]{3}( [0-9]{3})*\Z")]
    conda: bool
    """Whether conda-forge's ``cuda-compat`` package offers it."""


class Fault(Row, frozen=True):
    """Stacks that the rules allow, and that have failed in the field. Limits are specifiers."""

    capabilities: str
    symptom: str
    cause: Cause | None = None
    """With none, the stack works for most uses, and only gets a warning."""
    framework: str | None = None
    versions: str = ""
    cuda: str = ""


class Cudnn(Row, frozen=True):
    cudnn: Number
    cuda: Number
    min_capability: Series
    wheel: datetime.date | None = None
    """The day on which NVIDIA published it as a wheel, if it did."""
    conda: bool = False


class LibraryRole(Row, frozen=True):
    """What it means when one of NVIDIA's libraries has no kernels for a GPU."""

    files: str
    """File names up to their first dot or dash, with shell wildcards, between spaces."""
    role: Literal["essential", "optional"]


class GpuPackage(Row, frozen=True):
    """What a package works without, which its binaries cannot tell."""

    packages: str
    """Normalised names, with shell wildcards, between spaces."""
    optional: Literal["kernels", "libraries"]
    """Its own kernels, or the CUDA libraries that it opens by name."""


class NvidiaPackages(Row, frozen=True):
    """A group of NVIDIA's packages. ``nvidia/packages.py`` says what each group means."""

    group: NvidiaGroup
    packages: str


class Python(Row, frozen=True):
    python: Series
    released: datetime.date


class Unsupported(Row, frozen=True):
    """GPU packages that no framework file describes."""

    packages: str
    """Normalised names, with shell wildcards, between spaces."""


class OtherHardware(Row, frozen=True):
    """How a request asks for hardware that is not NVIDIA's. Each list has shell wildcards."""

    hardware: str
    packages: str
    """Normalised names of the builds and plugins for it, between spaces."""
    extras: str = ""
    """The extras that mean it, whichever package has them."""
    framework_extras: str = ""
    """The extras that mean it only on a framework."""
    builds: str = ""
    """Local versions, such as the ``rocm6.2`` of ``2.5.1+rocm6.2``. Indexes are named the same."""


class Follower(Row, frozen=True):
    """Packages whose pins hold for only one release of a framework, or with none named, of any."""

    packages: str
    """Normalised names, with shell wildcards, between spaces."""
    action: Literal["drop", "unpin"]
    framework: str | None = None


class Naming(Row, frozen=True):
    """Names in users' files that are not simply packages on the Python index."""

    packages: str
    """Normalised names, with shell wildcards, between spaces."""
    kind: Literal["cuda", "renamed", "stub", "program", "python", "library", "system"]
    becomes: str | None = None


class Page(Row, frozen=True):
    """A vendor's own index or page of links."""

    places: str
    """URLs less their scheme, with shell wildcards, between spaces."""


class Build(Row, frozen=True):
    """One release of a framework, compiled one way. docs/frameworks.md describes the fields."""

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
        """The full version under which a release of a companion is published for this build."""
        if self.index == "vendor" and name not in self.companions_without_variant:
            return f"{release}+{self.variant}"
        return release


class Workloads(Struct, frozen=True, forbid_unknown_fields=True):
    mandatory: Annotated[tuple[str, ...], Meta(min_length=1)]
    mandatory_on_gpu: tuple[str, ...] = ()


class Framework(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    schema: Literal[1]
    name: str
    module: str
    essential: tuple[str, ...]
    workloads: Workloads
    builds: Annotated[tuple[Build, ...], Meta(min_length=1)]
    aliases: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    toolkit: dict[str, str] = field(default_factory=dict)
    compiles_at_run_time: bool = False
    other_minors: Literal["newer", "any"] | None = None
    """The other series of a build's CUDA major that it runs on, by minor-version compatibility."""
    cpu_mode: bool = True
    cudnn_optional: bool = False
    licence_variable: str | None = None
    settings: tuple[str, ...] = ()
    """The variables that steer it, with shell wildcards."""
    optional_c: tuple[str, ...] = ()
    variables_with: dict[str, Variables] = field(default_factory=dict)
    refreshable: bool = False
    """Whether ``envbuild refresh`` can derive rows for new releases from their wheels."""
    refresh_companions: bool = False
    """Whether ``envbuild refresh`` also matches its companions' new releases to its builds."""

    @cached_property
    def packages(self) -> set[str]:
        """The distributions that are this framework."""
        return {build.package for build in self.builds if build.package}

    @cached_property
    def companions(self) -> set[str]:
        """The distributions that are released in step with it."""
        return {name for build in self.builds for name in build.companions}
