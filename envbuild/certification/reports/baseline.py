"""How cells differ from those of a baseline."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from envbuild.certification.cell import Cell
from envbuild.certification.reports.outcome import height, outcome_of

Kind = Literal["newly broken", "lower level", "fixed", "new"]

_BROKEN = ("failed", "error", "incompatible")


class Change(NamedTuple):
    kind: Kind
    was: str | None

    def __str__(self) -> str:
        return f"{self.kind} (was {self.was})" if self.was else self.kind


def compare(cells: Sequence[Cell], baseline: Sequence[Cell]) -> dict[str, Change]:
    """By id, for the cells that changed. With no baseline none did."""
    earlier = {cell.id: cell for cell in baseline}
    found = ((cell.id, _change(cell, earlier.get(cell.id))) for cell in cells if earlier)
    return {name: change for name, change in found if change}


def having(kind: Kind, changes: dict[str, Change]) -> list[str]:
    return [name for name, change in changes.items() if change.kind == kind]


def dropped(cells: Sequence[Cell], baseline: Sequence[Cell]) -> list[str]:
    """The ids that only the baseline has."""
    present = {cell.id for cell in cells}
    return [cell.id for cell in baseline if cell.id not in present]


def _change(now: Cell, before: Cell | None) -> Change | None:
    if before is None:
        return Change("new", None)
    was = outcome_of(before).word
    if before.status == "passed" and now.status in _BROKEN:
        return Change("newly broken", was)
    if before.status in _BROKEN and now.status == "passed":
        return Change("fixed", was)
    if before.status == now.status == "passed" and height(now) < height(before):
        return Change("lower level", was)
    return None
