"""What Linux knows of NVIDIA's cards and kernel module, even when ``nvidia-smi`` fails."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")

_NVIDIA = "0x10de"
# VGA and 3D controllers. A card's audio and USB functions, and NVSwitches, have other classes.
_GPU_CLASSES = ("0x0300", "0x0302")


class PciCard(NamedTuple):
    address: str
    module: str | None
    """The kernel module that holds it."""


def module_version() -> str | None:
    """The version of NVIDIA's kernel module, if it is loaded."""
    first_line = _read(ROOT / "proc/driver/nvidia/version").partition("\n")[0]
    found = re.search(r" ([0-9]{3}(?:\.[0-9]{1,3}){1,2})\b", first_line)
    return found[1] if found else None


def device_minor(address: str) -> int | None:
    """The N of a card's ``/dev/nvidiaN``, which need not be its index."""
    text = _read(ROOT / "proc/driver/nvidia/gpus" / address / "information")
    found = re.search(r"Device Minor:\s*([0-9]+)", text)
    return int(found[1]) if found else None


def pci_cards() -> list[PciCard]:
    return [
        PciCard(device.name, link.readlink().name if link.is_symlink() else None)
        for device in sorted((ROOT / "sys/bus/pci/devices").glob("*"))
        if _read(device / "vendor") == _NVIDIA and _read(device / "class").startswith(_GPU_CLASSES)
        for link in [device / "driver"]
    ]


def _read(path: Path) -> str:
    try:
        return path.read_text("ascii", errors="replace").strip()
    except OSError:
        return ""
