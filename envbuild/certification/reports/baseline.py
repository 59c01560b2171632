"""Compare results with those of an earlier run, the baseline."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from envbuild.certification.cell import Cell
from envbuild.certification.reports.outcome import get_outcome, rank_level

ChangeKind = Literal["newly broken", "lower level", "fixed", "new"]

_BROKEN_STATUSES = ("failed", "error", "incompatible")


class BaselineChange(NamedTuple):
    """How a cell's result differs from the baseline. ``was`` is its outcome in the baseline."""

    kind: ChangeKind
    was: str | None

    def __str__(self) -> str:
        return f"{self.kind} (was {self.was})" if self.was else self.kind


def compare_with_baseline(
    cells: Sequence[Cell], baseline: Sequence[Cell]
) -> dict[str, BaselineChange]:
    """Map the id of each changed cell to its change. An empty baseline gives no changes."""
    if not baseline:
        return {}
    baseline_by_id = {cell.id: cell for cell in baseline}
    changes = {}
    for cell in cells:
        change = _compare_cell(cell, baseline_by_id.get(cell.id))
        if change:
            changes[cell.id] = change
    return changes


def list_changed_ids(changes: Mapping[str, BaselineChange], kind: ChangeKind) -> list[str]:
    """Return the ids of the cells whose change since the baseline is ``kind``, like ``fixed``."""
    return [cell_id for cell_id, change in changes.items() if change.kind == kind]


def list_dropped_ids(cells: Sequence[Cell], baseline: Sequence[Cell]) -> list[str]:
    """Return the ids of the cells that only the baseline has."""
    current_ids = {cell.id for cell in cells}
    return [cell.id for cell in baseline if cell.id not in current_ids]


def _compare_cell(now: Cell, before: Cell | None) -> BaselineChange | None:
    if before is None:
        return BaselineChange("new", None)
    was = get_outcome(before).word
    if before.status == "passed" and now.status in _BROKEN_STATUSES:
        return BaselineChange("newly broken", was)
    if before.status in _BROKEN_STATUSES and now.status == "passed":
        return BaselineChange("fixed", was)
    if before.status == now.status == "passed" and rank_level(now) < rank_level(before):
        return BaselineChange("lower level", was)
    return None
