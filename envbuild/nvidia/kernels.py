"""Which GPUs a piece of device code runs on.

From the CUDA C++ Programming Guide, "Binary Compatibility" and "PTX Compatibility".
"""

from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple

from envbuild.matrix.versions import version


class Kernel(NamedTuple):
    """A compilation target: ``sm_90a`` is SASS, ``compute_75`` is PTX."""

    ptx: bool
    capability: tuple[int, int]
    suffix: str

    def runs_on(self, capability: str) -> bool:
        gpu = version(capability).release
        if self.suffix == "a":
            return gpu == self.capability
        if self.ptx and not self.suffix:
            return gpu >= self.capability
        return gpu[0] == self.capability[0] and gpu >= self.capability


@cache
def parse_kernel(name: str) -> Kernel:
    kind, _, rest = name.partition("_")
    digits = rest.rstrip("af")
    return Kernel(kind == "compute", divmod(int(digits), 10), rest[len(digits) :])


def coverage(kernels: Iterable[str], capability: str) -> Literal["native", "ptx", "none"]:
    """The best that these kernels offer a GPU."""
    return _coverage(tuple(kernels), capability)


@cache
def _coverage(kernels: tuple[str, ...], capability: str) -> Literal["native", "ptx", "none"]:
    usable = [kernel for kernel in map(parse_kernel, kernels) if kernel.runs_on(capability)]
    if not usable:
        return "none"
    return "ptx" if all(kernel.ptx for kernel in usable) else "native"


def why_not(kernels: Iterable[str], capability: str) -> str:
    """The end of a sentence that says why none of these kernels serves a GPU."""
    names = sorted(kernels, key=lambda name: parse_kernel(name).capability)
    if not names:
        return "it holds none at all"
    gpu = version(capability).release
    if gpu < parse_kernel(names[0]).capability:
        return f"it starts at {names[0]}"
    if gpu > parse_kernel(names[-1]).capability:
        return f"it ends at {names[-1]}"
    return f"it has {' '.join(names)}"
