"""A stack: versions that belong together."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from envbuild.matrix.schema import Build, Framework, Number, Release, Series
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version, within

Name = Annotated[str, Meta(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?\Z", max_length=200)]

# Libraries changed their sonames with each series until this one.
_STABLE_SONAMES = "11.2"


class Stack(Struct, frozen=True):
    """Frameworks and their versions, with the Python, CUDA and cuDNN under them."""

    frameworks: dict[Name, Release]
    python: Series
    cuda: Series | None
    cudnn: Number | None

    def __str__(self) -> str:
        parts = [f"{name} {release}" for name, release in self.frameworks.items()]
        labelled = (("Python", self.python), ("CUDA", self.cuda), ("cuDNN", self.cudnn))
        return ", ".join(parts + [f"{label} {value}" for label, value in labelled if value])


class Part(NamedTuple):
    """One framework in a stack, and the build of it."""

    framework: Framework
    build: Build

    @property
    def brings_cuda(self) -> bool:
        """Whether the build pins its own CUDA libraries, or carries them."""
        return not self.framework.toolkit or self.build.pins_cuda

    @property
    def shares_cuda(self) -> bool:
        """Whether it brings them as NVIDIA's wheels, which another framework can use too."""
        return self.brings_cuda and "cuda" not in self.build.bundled

    def tolerates(self, cuda: str) -> bool:
        """Whether it runs on a series outside its own, by minor-version compatibility."""
        framework, build = self
        if not framework.other_minors or self.brings_cuda or within(cuda, build.cuda):
            return False
        built, given = version(build.cuda[0]), version(cuda)
        if built.major != given.major or min(built, given) < version(_STABLE_SONAMES):
            return False
        # A stack names a release and a series, so the two must lead back to one build.
        siblings = (version(b.cuda[0]) for b in framework.builds if b.version == build.version)
        same_major = [start for start in siblings if start.major == given.major]
        if below := [start for start in same_major if start <= given]:
            return built == max(below)
        return framework.other_minors == "any" and built == min(same_major)

    def label(self, cuda: str) -> str:
        return f"{self.framework.name} {self.build.version} (CUDA {cuda})"


def cuda_series(part: Part) -> list[str]:
    """Every CUDA series that a build runs with."""
    return [c for c in GLOBAL.toolkits if within(c, part.build.cuda) or part.tolerates(c)]


def parts_of(stack: Stack) -> list[Part]:
    """The matrix rows behind a stack. A release that the matrix lacks has none."""
    known = GLOBAL.frameworks
    parts = (
        Part(known[name], build)
        for name, release in stack.frameworks.items()
        if name in known
        for build in known[name].builds
        if build.version == release
    )
    return [part for part in parts if stack.cuda in cuda_series(part)]
