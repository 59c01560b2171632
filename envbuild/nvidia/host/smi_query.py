"""Asking ``nvidia-smi`` for its GPUs, wherever it runs."""

import csv
import re
from collections.abc import Callable, Sequence

from envbuild.model.target import Machine, check_gpu_platform
from envbuild.nvidia.drivers import parse_driver
from envbuild.nvidia.gpus import known_gpu
from envbuild.nvidia.host.description import Card, Description
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.nvidia.host.visible_gpus import Gpu, Order, pick, slices
from envbuild.util.errors import BadInputError

Ask = Callable[[Sequence[str]], str | None]
"""Runs ``nvidia-smi`` with these arguments, and gives its output, or None if it fails."""

# Drivers before about 510 do not know compute_cap, and refuse the whole query.
_QUERIES = ("name,driver_version,compute_cap", "name,driver_version")


def query(ask: Ask) -> Description:
    """The GPUs and the driver. Empty if ``nvidia-smi`` fails."""
    for fields in _QUERIES:
        output = ask([f"--query-gpu={fields}", "--format=csv,noheader"])
        if output is not None:
            lines = csv.reader(output.splitlines(), skipinitialspace=True)
            rows = [row for row in lines if len(row) >= 2 and row[1][:1].isdigit()]
            driver = parse_driver(rows[0][1]) if rows else None
            return Description(driver, gpus=tuple(_card(row[0], *row[2:3]) for row in rows))
    return Description()


def query_machines(
    ask: Ask, selection: Selection | None = None, order: Order = list
) -> list[Machine]:
    """The selected GPUs of those that ``nvidia-smi`` lists, as targets under its names for them."""
    if selection and selection.is_none:
        return []
    found = query(ask)
    cards = found.gpus
    if cards and selection and selection.devices:
        cards = tuple(gpu.card for gpu in _selected(ask, cards, selection, order))
    return [_machine(card, found.driver) for card in cards]


def query_gpus(ask: Ask, selection: Selection, order: Order = list) -> list[Gpu] | None:
    """The selected GPUs with what identifies them. None if ``nvidia-smi`` lists no GPU at all."""
    cards = query(ask).gpus
    return _selected(ask, cards, selection, order) if cards else None


def _selected(ask: Ask, cards: Sequence[Card], selection: Selection, order: Order) -> list[Gpu]:
    output = ask(["--query-gpu=uuid,pci.bus_id", "--format=csv,noheader"]) or ""
    # nvidia-smi gives the PCI domain eight digits, and the kernel at least four.
    rows = re.findall(r"^(GPU-[\w-]+), *(?:0000(?=\w{4}:))?(\S*)", output, re.MULTILINE)
    if len(rows) != len(cards):
        rows = [("", "")] * len(cards)
    gpus = [
        Gpu(str(index), card, uuid, bus.lower())
        for index, (card, (uuid, bus)) in enumerate(zip(cards, rows, strict=True))
    ]
    if any(device.startswith("MIG-") or ":" in device for device in selection.devices or ()):
        gpus += slices(ask(["-L"]) or "", gpus)
    return pick(selection, gpus, order)


def _card(name: str, capability: str = "") -> Card:
    return Card.of(name, capability if re.fullmatch(r"[0-9]+\.[0-9]", capability) else None)


def _machine(card: Card, driver: str | None) -> Machine:
    if known := known_gpu(card.name):
        check_gpu_platform(known)
    if card.compute_capability is None:
        raise BadInputError(
            f"This machine's driver does not say which generation its {card.name} is.",
            "Name the compute capability, like --gpu 8.6",
        )
    return Machine(card.name.removeprefix("NVIDIA "), card.compute_capability, driver)
