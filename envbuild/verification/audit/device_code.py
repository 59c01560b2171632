"""A library with device code, and whether that code runs on a machine."""

from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from envbuild.compatibility import rules
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version
from envbuild.model.target import Machine
from envbuild.nvidia import drivers
from envbuild.nvidia.kernels import parse_kernel


class Binary(Struct, frozen=True):
    file: str
    path: str = ""
    targets: tuple[str, ...] = ()
    """Every target that it has any code for."""
    kernels: tuple[str, ...] = ()
    """Those that most of it was compiled for."""
    ptx: dict[str, str] = field(default_factory=dict)
    """The version of the language, for each target that has PTX."""
    runtime: str | None = None
    """The first CUDA series with the runtime library that it links against."""
    error: str | None = None
    package: str | None = None
    pattern: str | None = None

    @property
    def role(self) -> str | None:
        """None unless it is one of NVIDIA's."""
        return GLOBAL.role_of(self.file)

    @property
    def oldest_cuda(self) -> str | None:
        """The first series of the CUDA that it was built with, where that shows."""
        written = (drivers.series_for_ptx(language) for language in self.ptx.values())
        newest = max(written, key=version, default=None)
        return drivers.known_series(self.runtime or (newest and f"{version(newest).major}.0"))

    @property
    def is_placeholder(self) -> bool:
        """One of NVIDIA's with a single target, nvcc's default, has no kernels in its fat binaries.

        cuFFT 11 names only sm_52, and stores its kernels elsewhere.
        """
        numbers = {parse_kernel(name).capability for name in self.targets}
        return self.role == "optional" and len(numbers) == 1

    def judge(self, machine: Machine, cuda: str | None, *, most: bool = False) -> rules.Verdict:
        """Whether any of its code runs there, or most of it.

        NVIDIA's libraries keep each GPU's kernels apart, so for them only "any" has a meaning.
        PTX tells which CUDA wrote it; ``cuda`` stands in where it does not.
        """
        names = self.kernels if most else self.targets
        capability = machine.compute_capability
        usable = [n for n in self.ptx if capability and parse_kernel(n).runs_on(capability)]
        # The driver compiles the PTX that is nearest to the GPU.
        if nearest := max((n for n in usable if n in names), key=parse_kernel, default=None):
            cuda = drivers.series_for_ptx(self.ptx[nearest])
        cuda = drivers.known_series(cuda) or list(GLOBAL.toolkits)[-1]
        return rules.judge_kernels(self.file, names, cuda, machine)


class Survey(Struct):
    binaries: list[Binary]


def listed(names: Iterable[str], most: int = 4) -> str:
    """The first few of many names."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


def in_order(kernels: Iterable[str]) -> str:
    return " ".join(sorted(kernels, key=parse_kernel))


def common(binaries: Sequence[Binary]) -> set[str]:
    """The targets that most of every one was compiled for."""
    return set.intersection(*(set(binary.kernels) for binary in binaries))
