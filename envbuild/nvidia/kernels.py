"""Decide which GPUs can run compiled CUDA kernels.

The rules are from the CUDA C++ Programming Guide, "Binary Compatibility" and "PTX Compatibility".
"""

from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple

from envbuild.matrix.versions import parse_version

Coverage = Literal["native", "ptx", "none"]


class KernelTarget(NamedTuple):
    """A compilation target: ``sm_90a`` is machine code (SASS), and ``compute_75`` is PTX."""

    ptx: bool
    capability: tuple[int, int]
    suffix: str
    """The letter after the number, as in ``sm_90a``, or an empty string.

    ``a`` code runs only on exactly this compute capability. ``f`` code also runs on later
    capabilities with the same major version.
    """

    def runs_on(self, capability: str) -> bool:
        """Return whether a GPU of this compute capability can run the code."""
        gpu = parse_version(capability).release
        if self.suffix == "a":
            return gpu == self.capability
        if self.ptx and not self.suffix:
            return gpu >= self.capability
        return gpu[0] == self.capability[0] and gpu >= self.capability


@cache
def parse_kernel(name: str) -> KernelTarget:
    """Return the compilation target for a name such as ``sm_90a`` or ``compute_75``."""
    kind, _, architecture = name.partition("_")
    digits = architecture.rstrip("af")
    suffix = architecture.removeprefix(digits)
    return KernelTarget(kind == "compute", divmod(int(digits), 10), suffix)


def kernel_coverage(kernels: Iterable[str], capability: str) -> Coverage:
    """Return how a GPU can run code compiled for ``kernels``, such as ``["sm_80", "compute_90"]``.

    The result is "native" if there is machine code for the GPU, "ptx" if the driver must first
    compile PTX for it, and "none" if the code cannot run.
    """
    return _compute_coverage(tuple(kernels), capability)


@cache
def _compute_coverage(kernels: tuple[str, ...], capability: str) -> Coverage:
    usable = [kernel for kernel in map(parse_kernel, kernels) if kernel.runs_on(capability)]
    if not usable:
        return "none"
    return "ptx" if all(kernel.ptx for kernel in usable) else "native"


def explain_missing_kernels(kernels: Iterable[str], capability: str) -> str:
    """Return why code compiled for ``kernels`` does not run on a GPU of this compute capability.

    The result is a phrase for an error message, such as "it starts at sm_70".
    """
    names = sorted(kernels, key=lambda name: parse_kernel(name).capability)
    if not names:
        return "it has no kernels at all"
    gpu = parse_version(capability).release
    if gpu < parse_kernel(names[0]).capability:
        return f"it starts at {names[0]}"
    if gpu > parse_kernel(names[-1]).capability:
        return f"it ends at {names[-1]}"
    return f"it has {' '.join(names)}"
