"""Parse the output of ``nvidia-smi --query-gpu=... --format=csv``, with or without its header."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import sm_name
from envbuild.nvidia.gpus import find_known_gpu, looks_like_gpu
from envbuild.nvidia.host.tool_output import DRIVER_VERSION, PCI_ADDRESS, GpuMention

_OLDEST_DRIVER_BRANCH = 304
_MAX_LINE_LENGTH = 8000
_COLUMN_NAMES = {
    "name": "name",
    "gpu_name": "name",
    "driver_version": "driver",
    "kmd_version": "driver",
    "compute_cap": "capability",
    **dict.fromkeys(("index", "uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id"), "position"),
}
_QUERY_OPTION = re.compile(r"--query-gpu[= ][\"']?([\w.,]{1,2000})")
# Where a web page has joined the rows, a name that follows a value begins the next one.
_LOST_LINE_BREAK = re.compile(
    r"(?:(?<=[0-9\]%])|(?<=MiB)|(?<=_version)|(?<=_cap)) (?=(?:NVIDIA|Tesla|GeForce|Quadro) )"
)


class SmiCsvRow(NamedTuple):
    """The GPU and the driver version in one row. Either may be missing."""

    gpu: GpuMention | None
    driver: str | None


def parse_smi_csv(text: str, matrix: Matrix) -> Iterator[SmiCsvRow]:
    """Yield the CSV rows in a text that name a GPU or a driver.

    Tabs in ``text`` must not have been replaced by spaces, because they may separate the columns.
    """
    header: list[str] = []
    for line_number, line in enumerate(_LOST_LINE_BREAK.sub("\n", text).split("\n")):
        if not line or len(line) > _MAX_LINE_LENGTH:
            continue
        # A pasted command line names the columns too.
        command = _QUERY_OPTION.search(line)
        if command:
            header = [_COLUMN_NAMES.get(field, "") for field in command[1].split(",")]
            continue
        cells = _split_cells(line)
        column_names = [_COLUMN_NAMES.get(cell.lower().replace(" ", "_"), "") for cell in cells]
        if "name" in column_names or "driver" in column_names:
            header = column_names
            continue
        row = None
        if len(header) == len(cells):
            row = _make_row(dict(zip(header, cells, strict=True)), line_number, matrix)
        row = row or _make_row(_guess_columns(cells, matrix), line_number, matrix)
        if row:
            yield row


def _split_cells(line: str) -> list[str]:
    # A spreadsheet may have changed the delimiter, and with it the decimal mark.
    delimiter = next((mark for mark in "\t;|" if mark in line), ",")
    cells = line.strip("|").split(delimiter)
    return [cell.strip(" \"'").replace(",", ".") for cell in cells]


def _make_row(columns: dict[str, str], line_number: int, matrix: Matrix) -> SmiCsvRow | None:
    name = columns.get("name", "")
    driver = columns.get("driver")
    if not re.fullmatch(DRIVER_VERSION, driver or ""):
        driver = None
    capability = columns.get("capability")
    if not re.fullmatch(r"[1-9][0-9]?\.[0-9]", capability or ""):
        capability = None
    if not (driver or capability or looks_like_gpu(name, matrix)):
        return None
    if not name and capability:
        name = sm_name(capability)
    if not name:
        return SmiCsvRow(None, driver)
    position = columns.get("position") or f"line {line_number}"
    return SmiCsvRow(GpuMention(position, name[:70], capability), driver)


def _guess_columns(cells: list[str], matrix: Matrix) -> dict[str, str]:
    """Guess which cells of a row without a header are the GPU name, the driver, and so on.

    Return the cells by column name. A cell whose meaning is uncertain is left out.
    """
    name = next((cell for cell in cells if looks_like_gpu(cell, matrix)), None)
    if name is None:
        return {}
    versions = [cell for cell in cells if re.fullmatch(DRIVER_VERSION, cell)]
    capabilities = [cell for cell in cells if cell in matrix.architectures]
    if not (versions or capabilities or find_known_gpu(name, matrix)):
        return {}

    columns = {"name": name}
    three_part_versions = [version for version in versions if version.count(".") == 2]
    # With nounits, a power in watts looks like a driver version with two parts.
    has_watts = any(re.fullmatch(r"[0-9]{1,2}\.[0-9]{2}|[0-9]+\.00", cell) for cell in cells)
    if three_part_versions:
        columns["driver"] = three_part_versions[0]
    elif len(versions) == 1 and int(versions[0][:3]) >= _OLDEST_DRIVER_BRANCH and not has_watts:
        columns["driver"] = versions[0]
    if len(capabilities) == 1:
        columns["capability"] = capabilities[0]
    positions = [cell for cell in cells if re.match(rf"GPU-|{PCI_ADDRESS}", cell)]
    if positions:
        columns["position"] = positions[0]
    return columns
