"""Parse the choice of GPUs to use, from ``--gpus`` or from ``CUDA_VISIBLE_DEVICES``."""

import os
import re
from typing import Literal, Self

from msgspec import Struct

from envbuild.util.errors import BadInputError, quoted

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
DEVICE_ORDER_VARIABLE = "CUDA_DEVICE_ORDER"

_UUID = r"(?:GPU-|MIG-|MIG-GPU-)[0-9A-Fa-f][0-9A-Fa-f-]{0,35}(?:/[0-9]{1,3}/[0-9]{1,3})?"
_INDEX = r"[0-9]{1,3}(?::[0-9]{1,3})?"
# CUDA reads a number as C does, and ignores what follows its digits.
_INDEX_IN_VARIABLE = r"\+?0*([0-9]{1,3})(?![0-9]).*"
_MAX_GPUS = 64


class GpuSelection(Struct, frozen=True):
    """The GPUs to use: all of them, unless ``devices`` names some."""

    devices: tuple[str, ...] | None = None
    """The selected GPUs, in the order that the user gave. None means all, and ``()`` means none.

    Each is an index, the start of a UUID, or a MIG slice (a partition of a GPU) such as ``0:1``.
    """
    order: Literal["PCI_BUS_ID", "FASTEST_FIRST"] = "PCI_BUS_ID"
    """The order in which GPUs are numbered.

    nvidia-smi and Docker number them by PCI address. CUDA by default puts the fastest first.
    """
    from_variable: bool = False
    """Whether the selection comes from ``CUDA_VISIBLE_DEVICES``, and not from ``--gpus``.

    If the variable names a GPU that does not exist, that entry and all later entries are ignored,
    as they are by CUDA. If ``--gpus`` names such a GPU, that is an error.
    """
    why_none: str | None = None
    """The reason why no GPU is selected, if that was envbuild's decision and not the user's."""

    @classmethod
    def parse(cls, gpus: str | None) -> Self:
        """Parse the value of ``--gpus``. If that is None, read CUDA's environment variables."""
        if gpus is not None:
            return cls(_parse_gpus_flag(gpus))
        if VISIBLE_DEVICES_VARIABLE not in os.environ:
            return cls()
        devices = _parse_visible_devices(os.environ[VISIBLE_DEVICES_VARIABLE])
        if os.environ.get(DEVICE_ORDER_VARIABLE) == "PCI_BUS_ID":
            return cls(devices, "PCI_BUS_ID", from_variable=True)
        return cls(devices, "FASTEST_FIRST", from_variable=True)

    @property
    def is_none(self) -> bool:
        """Whether no GPU at all is selected."""
        return self.devices == ()

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that make a child process see exactly the selected GPUs."""
        if self.devices is None:
            if VISIBLE_DEVICES_VARIABLE not in os.environ:
                return {}
            # The inherited variable must be overridden, but it has no value that means "all". A
            # long list of indexes works, because CUDA stops reading at the first GPU that does not
            # exist.
            return {VISIBLE_DEVICES_VARIABLE: ",".join(map(str, range(_MAX_GPUS)))}
        for device in self.devices:
            if ":" in device:
                raise BadInputError(
                    f"CUDA cannot be given the MIG slice {device} by its index.",
                    "Give its UUID, which `nvidia-smi -L` shows.",
                )
        return {VISIBLE_DEVICES_VARIABLE: ",".join(self.devices), DEVICE_ORDER_VARIABLE: self.order}

    def __str__(self) -> str:
        if self.from_variable:
            return f"{VISIBLE_DEVICES_VARIABLE}={','.join(self.devices or ())}"
        if self.devices is None:
            return "--gpus all"
        if self.is_none:
            return "--gpus none"
        return f"--gpus device={','.join(self.devices)}"


def _parse_gpus_flag(value: str) -> tuple[str, ...] | None:
    """Return the devices that a value of ``--gpus`` names, or None for all."""
    # Docker needs inner quotes around a list, as in '"device=0,1"', so people type them here too.
    text = value.strip().strip("\"'")
    if text in ("all", "count=all", "device=all"):
        return None
    if text == "none":
        return ()
    count = re.fullmatch(r"(?:count=)?([0-9]{1,3})", text)
    if count:
        return tuple(map(str, range(int(count[1]))))

    allowed = f"{_UUID}|{_INDEX}" if text.startswith("device=") else _UUID
    devices = []
    for entry in text.removeprefix("device=").split(","):
        device = entry.strip()
        if not re.fullmatch(allowed, device):
            raise BadInputError(
                f"{quoted(text)} is not a choice of GPUs.",
                "Use all, none, a count, device=0,2, or UUIDs as `nvidia-smi -L` shows them. "
                "To name the GPU model that an image is for, use --gpu.",
            )
        if device.isdigit():
            device = str(int(device))
        if device not in devices:
            devices.append(device)
    return tuple(devices)


def _parse_visible_devices(value: str) -> tuple[str, ...]:
    """Return the GPU indexes or UUIDs in a value of ``CUDA_VISIBLE_DEVICES``.

    Like CUDA, stop at the first invalid entry, and return no GPU at all if an entry is repeated.
    """
    # The first entry decides between UUIDs and indexes.
    uses_uuids = value.strip().startswith(("GPU-", "MIG-"))
    pattern = f"({_UUID})" if uses_uuids else _INDEX_IN_VARIABLE
    devices = []
    for entry in value.split(","):
        match = re.fullmatch(pattern, entry.strip())
        if not match:
            break
        devices.append(match[1])
    # If a GPU is named twice, CUDA sees no GPU at all.
    if len(set(devices)) < len(devices):
        return ()
    return tuple(devices)
