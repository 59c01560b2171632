"""Find which of a machine's GPUs ``--gpus`` or ``CUDA_VISIBLE_DEVICES`` refers to."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from envbuild.matrix.versions import parse_version
from envbuild.nvidia.host.description import ReportedGpu
from envbuild.nvidia.host.gpu_selection import GpuSelection
from envbuild.util.errors import BadInputError

CudaOrder = Callable[[], Sequence[str]]
"""A function that returns the GPUs' UUIDs in CUDA's default order, or nothing if it is unknown."""


@dataclass(frozen=True)
class GpuDevice:
    """A GPU or a MIG slice (a partition of a GPU), as nvidia-smi lists it."""

    index: str
    card: ReportedGpu
    uuid: str = ""
    bus: str = ""
    """The PCI address, in the form that Linux uses in /proc and /sys: ``0000:01:00.0``."""


def parse_mig_slices(listing: str, gpus: Sequence[GpuDevice]) -> list[GpuDevice]:
    """Return the MIG slices (partitions) of ``gpus``. ``listing`` is ``nvidia-smi -L``'s output."""
    gpus_by_index = {gpu.index: gpu for gpu in gpus}
    slices = []
    parent = None
    for line in listing.splitlines():
        gpu_line = re.match(r"GPU ([0-9]+):", line)
        slice_line = re.search(r"Device +([0-9]+): \(UUID: (MIG-[^)]+)\)", line)
        if gpu_line:
            parent = gpus_by_index.get(gpu_line[1])
        elif parent and slice_line:
            index = f"{parent.index}:{slice_line[1]}"
            slices.append(replace(parent, index=index, uuid=slice_line[2]))
    return slices


def select_gpus(
    selection: GpuSelection, gpus: Sequence[GpuDevice], cuda_order: CudaOrder = list
) -> list[GpuDevice]:
    """Return those of the machine's ``gpus`` that ``selection`` names, in the order named.

    ``cuda_order`` returns the GPUs' UUIDs in the order in which CUDA numbers them. It is needed for
    the indexes in ``CUDA_VISIBLE_DEVICES``, which can differ from nvidia-smi's.

    Raise ``BadInputError`` if ``--gpus`` names a GPU that the machine does not have.
    """
    whole_gpus = [gpu for gpu in gpus if ":" not in gpu.index]
    if selection.devices is None or not gpus:
        return whole_gpus
    if selection.order == "FASTEST_FIRST" and any(map(str.isdigit, selection.devices)):
        whole_gpus = _sort_fastest_first(whole_gpus, cuda_order)
    gpus_by_index = {gpu.index: gpu for gpu in gpus}
    for position, gpu in enumerate(whole_gpus):
        gpus_by_index[str(position)] = gpu

    selected = []
    for device in selection.devices:
        uuid_matches = [gpu for gpu in gpus if gpu.uuid.lower().startswith(device.lower())]
        if device in gpus_by_index:
            selected.append(gpus_by_index[device])
        elif len(uuid_matches) == 1:
            selected.append(uuid_matches[0])
        elif selection.from_variable:
            break
        elif uuid_matches:
            raise BadInputError(f"Several GPUs begin with {device}.", _describe_gpus(gpus))
        else:
            raise BadInputError(f"There is no GPU {device}.", _describe_gpus(gpus))
    return list(dict.fromkeys(selected))


def _describe_gpus(gpus: Sequence[GpuDevice]) -> str:
    labels = [f"{gpu.index} ({gpu.card.name}, {gpu.uuid or 'no UUID'})" for gpu in gpus]
    return f"The machine has {', '.join(labels)}."


def _sort_fastest_first(gpus: list[GpuDevice], cuda_order: CudaOrder) -> list[GpuDevice]:
    if len({gpu.card for gpu in gpus}) == 1:
        return gpus
    gpus_by_uuid = {gpu.uuid: gpu for gpu in gpus}
    uuids = cuda_order()
    if uuids and set(uuids) <= set(gpus_by_uuid):
        return [gpus_by_uuid[uuid] for uuid in uuids]
    # NVIDIA does not publish how CUDA measures speed. The compute capability is the best guess.
    return sorted(
        gpus, key=lambda gpu: parse_version(gpu.card.compute_capability or "0"), reverse=True
    )
