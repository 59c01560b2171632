"""Which GPUs a selection means on one machine."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from envbuild.matrix.versions import version
from envbuild.nvidia.host.description import Card
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.util.errors import BadInputError

Order = Callable[[], Sequence[str]]
"""Gives the UUIDs as CUDA counts them by default, or none if it cannot."""


@dataclass(frozen=True)
class Gpu:
    """A GPU or a MIG slice, as nvidia-smi lists it."""

    index: str
    card: Card
    uuid: str = ""
    bus: str = ""
    """The PCI address, as the kernel writes it."""


def slices(listing: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The MIG slices in the output of ``nvidia-smi -L``."""
    found, parent = [], None
    for line in listing.splitlines():
        if whole := re.match(r"GPU ([0-9]+):", line):
            parent = next((gpu for gpu in gpus if gpu.index == whole[1]), None)
        elif parent and (part := re.search(r"Device +([0-9]+): \(UUID: (MIG-[^)]+)\)", line)):
            found.append(replace(parent, index=f"{parent.index}:{part[1]}", uuid=part[2]))
    return found


def pick(selection: Selection, gpus: Sequence[Gpu], order: Order = list) -> list[Gpu]:
    """The selected ones, in the selection's order."""
    whole = [gpu for gpu in gpus if ":" not in gpu.index]
    if selection.devices is None or not gpus:
        return whole
    if selection.order == "FASTEST_FIRST" and any(map(str.isdigit, selection.devices)):
        whole = _fastest_first(whole, order)
    numbered = {gpu.index: gpu for gpu in gpus} | {str(n): gpu for n, gpu in enumerate(whole)}
    picked = []
    for device in selection.devices:
        fitting = [gpu for gpu in gpus if gpu.uuid.lower().startswith(device.lower())]
        if gpu := numbered.get(device) or (fitting[0] if len(fitting) == 1 else None):
            picked.append(gpu)
        elif selection.from_variable:
            break
        else:
            known = (f"{gpu.index} ({gpu.card.name}, {gpu.uuid or 'no UUID'})" for gpu in gpus)
            raise BadInputError(
                f"Several GPUs begin with {device}." if fitting else f"There is no GPU {device}.",
                f"The machine has {', '.join(known)}.",
            )
    return list(dict.fromkeys(picked))


def _fastest_first(gpus: list[Gpu], order: Order) -> list[Gpu]:
    if len({gpu.card for gpu in gpus}) == 1:
        return gpus
    by_uuid = {gpu.uuid: gpu for gpu in gpus}
    if (uuids := order()) and set(uuids) <= set(by_uuid):
        return [by_uuid[uuid] for uuid in uuids]
    # CUDA's measure of speed is not published. The generation comes nearest.
    return sorted(gpus, key=lambda gpu: version(gpu.card.compute_capability or "0"), reverse=True)
