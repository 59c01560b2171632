"""Define ``Stack``: the versions of the frameworks, GPU packages, Python and CUDA in an image."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, field

from envbuild.matrix.package_schema import PackageVersion
from envbuild.matrix.schema import Build, Framework, Number, Release, Series
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import is_in_range, parse_version

PackageName = Annotated[str, Meta(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?\Z", max_length=200)]

# Before this series, CUDA's libraries changed their sonames with every minor version.
_FIRST_STABLE_SONAMES = "11.2"


class Stack(Struct, frozen=True):
    """Frameworks and GPU packages, with the Python, CUDA and cuDNN that they run on."""

    frameworks: dict[PackageName, Release]
    python: Series
    cuda: Series | None
    cudnn: Number | None
    packages: dict[PackageName, PackageVersion] = field(default_factory=dict)
    """The GPU packages that are not frameworks, by plain name: ``cudf``, not ``cudf-cu12``."""

    def __str__(self) -> str:
        versions = {**self.packages, **self.frameworks, "Python": self.python, "CUDA": self.cuda}
        versions["cuDNN"] = self.cudnn
        return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


class StackPart(NamedTuple):
    """A framework in a stack, with its chosen build, such as torch 2.7.1 for CUDA 12.6."""

    framework: Framework
    build: Build

    @property
    def brings_cuda(self) -> bool:
        """Whether installing the build also installs CUDA, as dependencies or inside its wheel."""
        return not self.framework.toolkit or self.build.pins_cuda

    @property
    def shares_cuda(self) -> bool:
        """Whether the build installs CUDA as separate NVIDIA wheels, which frameworks can share.

        This is False if CUDA is inside the build's own wheel, or if the build does not install
        CUDA.
        """
        return self.brings_cuda and "cuda" not in self.build.bundled

    def runs_on_other_minor(self, cuda: str) -> bool:
        """Return whether the build runs with ``cuda``, although it was compiled for another series.

        For example, a build for CUDA 12.2 may run with 12.6 by minor-version compatibility. The
        result is False for a series that the build was compiled for.
        """
        framework, build = self
        if not framework.other_minors or self.brings_cuda or is_in_range(cuda, build.cuda):
            return False
        built_for = parse_version(build.cuda[0])
        requested = parse_version(cuda)
        if built_for.major != requested.major:
            return False
        if min(built_for, requested) < parse_version(_FIRST_STABLE_SONAMES):
            return False

        # A Stack records only the release and the CUDA series, so these two must identify one
        # build. It is the release's build for the nearest older series or, if there is none, for
        # the oldest.
        same_major = []
        for sibling in framework.builds:
            series = parse_version(sibling.cuda[0])
            if sibling.version == build.version and series.major == requested.major:
                same_major.append(series)
        older = [series for series in same_major if series <= requested]
        if older:
            return built_for == max(older)
        return framework.other_minors == "any" and built_for == min(same_major)

    def label(self, cuda: str) -> str:
        """Return the build as messages name it, such as ``torch 2.7.1 (CUDA 12.6)``."""
        return f"{self.framework.name} {self.build.version} (CUDA {cuda})"


def list_cuda_series(part: StackPart, matrix: Matrix) -> list[str]:
    """Return every CUDA series that a build runs with, oldest first."""
    return [
        cuda
        for cuda in matrix.toolkits
        if is_in_range(cuda, part.build.cuda) or part.runs_on_other_minor(cuda)
    ]


def find_stack_parts(stack: Stack, matrix: Matrix) -> list[StackPart]:
    """Look up a stack's framework builds in the compatibility matrix. Skip unknown releases."""
    parts = []
    for name, release in stack.frameworks.items():
        framework = matrix.frameworks.get(name)
        if framework is None:
            continue
        for build in framework.builds:
            part = StackPart(framework, build)
            if build.version == release and stack.cuda in list_cuda_series(part, matrix):
                parts.append(part)
    return parts
