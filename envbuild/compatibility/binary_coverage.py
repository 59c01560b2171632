"""Tell a package's general GPU code from its optional parts, and from its alternative builds.

A binary has one fat binary for each source file. A *general* file is compiled for several
generations of GPUs. The other files are fast paths for one generation, such as ``sm_90a``.
"""

import re
from collections.abc import Sequence

from envbuild.matrix.versions import parse_version
from envbuild.model.gpu_binary import GpuBinary
from envbuild.nvidia.kernels import kernel_coverage, parse_kernel

_MIN_RUNNING_SHARE = 0.1
# For example libbitsandbytes_cuda126.so, or sm90/common_ops.so.
_VARIANT_LABEL = re.compile(r"(?<![a-z])(cuda|cu|sm)[_-]?[0-9]+([._][0-9]+)?[af]?(?![a-z])")


def find_deciding_targets(binary: GpuBinary, capability: str) -> tuple[str, ...]:
    """Return the architectures by which to judge whether a binary runs on a GPU.

    A few files that run on the GPU prove nothing. vLLM has one for sm_52, which is nvcc's default,
    and some with PTX that would run on any newer GPU.
    """
    if not binary.fatbins:
        has_most = kernel_coverage(binary.kernels, capability) != "none"
        return binary.kernels if has_most else binary.targets

    native = ptx = too_old = total = 0
    has_general = False
    for text, count in binary.fatbins.items():
        targets = text.split()
        coverage = kernel_coverage(targets, capability)
        is_general = _is_general(targets)
        has_general = has_general or is_general
        if not is_general and coverage != "native":
            continue
        total += count
        if coverage == "native":
            native += count
        elif coverage == "ptx":
            ptx += count
        elif not _starts_after(targets, capability):
            too_old += count
    if not has_general:
        return binary.targets

    # A package checks the GPU before it calls a file that needs a newer one. So a minority of the
    # files is enough for an old GPU, but not for a new one.
    enough = _MIN_RUNNING_SHARE * total
    if native > ptx + too_old and native >= enough:
        return binary.targets
    if native + ptx > too_old and native + ptx >= enough:
        return tuple(name for name in binary.targets if parse_kernel(name).ptx)
    main = binary.kernels or binary.targets
    return tuple(name for name in main if not parse_kernel(name).runs_on(capability))


def predates_gpu(binary: GpuBinary, capability: str | None) -> bool:
    """Return whether a binary has only general code, and all of it is for older GPUs."""
    if capability is None or not _is_general(binary.kernels):
        return False
    gpu = parse_version(capability).release
    kernels = [parse_kernel(name) for name in binary.kernels]
    return all(kernel.capability < gpu and not kernel.suffix for kernel in kernels)


def group_variants(binaries: Sequence[GpuBinary], cuda: str | None) -> list[list[GpuBinary]]:
    """Group the binaries that are builds of one library, for different CUDA versions or GPUs.

    A package loads one of each group. If some are built for the major version of ``cuda``, the
    others are left out.
    """
    groups: dict[str, list[GpuBinary]] = {}
    for binary in binaries:
        key = _VARIANT_LABEL.sub("*", (binary.path or binary.file).lower())
        groups.setdefault(key, []).append(binary)
    if cuda is None:
        return list(groups.values())
    major = parse_version(cuda).major
    narrowed = []
    for group in groups.values():
        matching = [binary for binary in group if _cuda_major(binary) in (major, None)]
        narrowed.append(matching or group)
    return narrowed


def _cuda_major(binary: GpuBinary) -> int | None:
    version = binary.runtime or binary.compiler
    return parse_version(version).major if version else None


def _is_general(targets: Sequence[str]) -> bool:
    return len({parse_kernel(name).capability[0] for name in targets}) > 1


def _starts_after(targets: Sequence[str], capability: str) -> bool:
    gpu = parse_version(capability).release
    return all(parse_kernel(name).capability > gpu for name in targets)
