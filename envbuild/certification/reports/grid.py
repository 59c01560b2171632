"""Cells laid out as stacks by targets, in the order of the plan."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from envbuild.certification.cell import Cell
from envbuild.certification.reports.cell_text import row_label, target_label
from envbuild.model.target import Machine


class Column(NamedTuple):
    label: str
    required: bool
    gpu: str
    driver: str
    """The label again, in two parts."""


class Row(NamedTuple):
    label: str
    shared: list[str]
    """The parts of the resolved stack that all of its cells have."""
    slots: list[list[Cell]]
    """One for each column. Only different plans put several cells in one."""

    @property
    def stack(self) -> str:
        """What the label does not already say of those parts."""
        said = self.label.split(", ")
        return ", ".join(part for part in self.shared if part not in said)

    def own_stack(self, cell: Cell) -> str:
        return ", ".join(part for part in _parts(cell) if part not in self.shared)


class Grid(NamedTuple):
    columns: list[Column]
    rows: list[Row]


def lay_out(cells: Sequence[Cell]) -> Grid:
    targets = list(dict.fromkeys(cell.target for cell in cells))
    required = {cell.target for cell in cells if cell.required}
    rows = defaultdict(list)
    for cell in cells:
        rows[row_label(cell)].append(cell)
    return Grid(
        [_column(target, target in required) for target in targets],
        [_row(label, members, targets) for label, members in rows.items()],
    )


def _column(target: Machine | None, required: bool) -> Column:
    label = target_label(target)
    gpu = target.gpu_label if target else label
    return Column(label, required, gpu, label.removeprefix(gpu).removeprefix(", "))


def _row(label: str, cells: Sequence[Cell], targets: Sequence[Machine | None]) -> Row:
    slots: dict[Machine | None, list[Cell]] = {target: [] for target in targets}
    for cell in cells:
        slots[cell.target].append(cell)
    first, *others = [_parts(cell) for cell in cells if cell.stack] or [[]]
    shared = [part for part in first if all(part in other for other in others)]
    return Row(label, shared, list(slots.values()))


def _parts(cell: Cell) -> list[str]:
    return str(cell.stack).split(", ") if cell.stack else []
