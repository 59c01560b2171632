"""``nvidia-smi --query-gpu=... --format=csv``, with or without its header."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from envbuild.matrix.tables import GLOBAL
from envbuild.nvidia.gpus import known_gpu, looks_like_gpu, sm_name
from envbuild.nvidia.host.tool_output import BUS, DRIVER, Mention

_MAX_LINE = 8000
_FIELDS = {
    "name": "name",
    "gpu_name": "name",
    "driver_version": "driver",
    "kmd_version": "driver",
    "compute_cap": "capability",
    **dict.fromkeys(("index", "uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id"), "place"),
}
_QUERY = re.compile(r"--query-gpu[= ][\"']?([\w.,]{1,2000})")
# Where a web page has joined the rows, a name that follows a value begins the next one.
_JOINED = re.compile(
    r"(?:(?<=[0-9\]%])|(?<=MiB)|(?<=_version)|(?<=_cap)) (?=(?:NVIDIA|Tesla|GeForce|Quadro) )"
)


class Row(NamedTuple):
    gpu: Mention | None
    driver: str | None


def rows(text: str) -> Iterator[Row]:
    """The GPU and driver in each row. ``text`` still has its tabs."""
    header: list[str] = []
    for number, line in enumerate(_JOINED.sub("\n", text).split("\n")):
        if not line or len(line) > _MAX_LINE:
            continue
        if command := _QUERY.search(line):
            header = [_FIELDS.get(field, "") for field in command[1].split(",")]
            continue
        cells = _cells(line)
        named = [_FIELDS.get(cell.lower().replace(" ", "_"), "") for cell in cells]
        if "name" in named or "driver" in named:
            header = named
            continue
        values = dict(zip(header, cells, strict=True)) if len(header) == len(cells) else {}
        row = _row(values, number) or _row(_by_shape(cells), number)
        if row:
            yield row


def _cells(line: str) -> list[str]:
    # A spreadsheet may have changed the delimiter, and with it the decimal mark.
    delimiter = next((mark for mark in "\t;|" if mark in line), ",")
    cells = (cell.strip(" \"'") for cell in line.strip("|").split(delimiter))
    return [cell.replace(",", ".") for cell in cells]


def _row(values: dict[str, str], number: int) -> Row | None:
    name, driver, capability = (values.get(key, "") for key in ("name", "driver", "capability"))
    driver = driver if re.fullmatch(DRIVER, driver) else ""
    capability = capability if re.fullmatch(r"[1-9][0-9]?\.[0-9]", capability) else ""
    if not (driver or capability or looks_like_gpu(name)):
        return None
    name = name[:70] or (capability and sm_name(capability))
    gpu = Mention(values.get("place") or f"line {number}", name, capability or None)
    return Row(gpu if name else None, driver or None)


def _by_shape(cells: list[str]) -> dict[str, str]:
    """Tell the columns by their values, where that leaves no doubt."""
    name = next(filter(looks_like_gpu, cells), None)
    if name is None:
        return {}
    values = {"name": name}
    numbers = [cell for cell in cells if re.fullmatch(DRIVER, cell)]
    # With nounits, watts look like a driver with two numbers.
    watts = [cell for cell in cells if re.fullmatch(r"[0-9]{1,2}\.[0-9]{2}|[0-9]+\.00", cell)]
    plausible = [n for n in numbers if n not in watts and int(n[:3]) >= 304]
    certain = [number for number in numbers if number.count(".") == 2]
    if certain or (len(plausible) == 1 and (numbers == plausible) and not watts):
        values["driver"] = (certain or plausible)[0]
    capabilities = [cell for cell in cells if cell in GLOBAL.architectures]
    if len(capabilities) == 1:
        values["capability"] = capabilities[0]
    if place := next((cell for cell in cells if re.match(rf"GPU-|{BUS}", cell)), None):
        values["place"] = place
    return values if numbers or capabilities or known_gpu(name) else {}
