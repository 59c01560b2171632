"""Which of a machine's GPUs to use, from ``--gpus`` or from ``CUDA_VISIBLE_DEVICES``."""

import os
import re
from typing import Literal, Self

from msgspec import Struct

from envbuild.util.errors import BadInputError, quoted

VISIBLE = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"

_UUID = r"(?:GPU-|MIG-|MIG-GPU-)[0-9A-Fa-f][0-9A-Fa-f-]{0,35}(?:/[0-9]{1,3}/[0-9]{1,3})?"
_INDEX = r"[0-9]{1,3}(?::[0-9]{1,3})?"
_MOST_GPUS = 64


class Selection(Struct, frozen=True):
    """All GPUs, unless ``devices`` names some."""

    devices: tuple[str, ...] | None = None
    """Indexes, MIG slices like ``0:1``, or the beginnings of UUIDs, in the order given."""
    order: Literal["PCI_BUS_ID", "FASTEST_FIRST"] = "PCI_BUS_ID"
    """What the indexes count. nvidia-smi and Docker go by the bus; CUDA by default does not."""
    from_variable: bool = False
    """A GPU that is not there then ends the list, as in CUDA. In ``--gpus`` it is an error."""
    why_none: str | None = None
    """Where envbuild itself chose to use no GPU."""

    @classmethod
    def parse(cls, gpus: str | None) -> Self:
        """From the text of ``--gpus``, or without one from CUDA's variables."""
        if gpus is not None:
            return cls(_from_flag(gpus))
        if VISIBLE not in os.environ:
            return cls()
        order: Literal["PCI_BUS_ID", "FASTEST_FIRST"] = (
            "PCI_BUS_ID" if os.environ.get(ORDER) == "PCI_BUS_ID" else "FASTEST_FIRST"
        )
        return cls(_from_variable(os.environ[VISIBLE]), order, from_variable=True)

    @property
    def is_none(self) -> bool:
        return self.devices == ()

    @property
    def variables(self) -> dict[str, str]:
        """What to add to this process's environment for a child to see exactly these GPUs."""
        if self.devices is not None:
            if mig := next((device for device in self.devices if ":" in device), None):
                raise BadInputError(
                    f"CUDA cannot be given the MIG slice {mig} by its index.",
                    "Give its UUID, which `nvidia-smi -L` shows.",
                )
            return {VISIBLE: ",".join(self.devices), ORDER: self.order}
        # No value means "all", but CUDA drops a list's rest at the first GPU that is not there.
        return {VISIBLE: ",".join(map(str, range(_MOST_GPUS)))} if VISIBLE in os.environ else {}

    def __str__(self) -> str:
        if self.from_variable:
            return f"{VISIBLE}={','.join(self.devices or ())}"
        if not self.devices:
            return "--gpus none" if self.is_none else "--gpus all"
        return f"--gpus device={','.join(self.devices)}"


def _from_flag(gpus: str) -> tuple[str, ...] | None:
    # Docker wants a list in quotes of its own, so people type them.
    text = gpus.strip().strip("\"'")
    if text in ("all", "count=all", "device=all"):
        return None
    if text == "none":
        return ()
    if count := re.fullmatch(r"(?:count=)?([0-9]{1,3})", text):
        return tuple(map(str, range(int(count[1]))))
    entries = [entry.strip() for entry in text.removeprefix("device=").split(",")]
    allowed = f"{_UUID}|{_INDEX}" if text.startswith("device=") else _UUID
    if not all(re.fullmatch(allowed, entry) for entry in entries):
        raise BadInputError(
            f"{quoted(text)} is not a choice of GPUs.",
            "Use all, none, a count, device=0,2, or UUIDs as `nvidia-smi -L` shows them. "
            "The kind of GPU that an image is for goes after --gpu.",
        )
    return tuple(dict.fromkeys(str(int(entry)) if entry.isdigit() else entry for entry in entries))


def _from_variable(text: str) -> tuple[str, ...]:
    """The first entry decides between UUIDs and indexes. A GPU named twice hides them all."""
    by_uuid = text.strip().startswith(("GPU-", "MIG-"))
    devices = []
    for entry in map(str.strip, text.split(",")):
        # CUDA reads a number as C does, and ignores what follows its digits.
        found = re.fullmatch(f"({_UUID})" if by_uuid else r"\+?0*([0-9]{1,3})(?![0-9]).*", entry)
        if not found:
            break
        devices.append(found[1])
    return tuple(devices) if len(set(devices)) == len(devices) else ()
