"""Choose the outcome that reports show for a cell: its level if it passed, or else its status."""

from typing import NamedTuple

from envbuild.certification.cell import Cell
from envbuild.model.certificate import Level


class CellOutcome(NamedTuple):
    """How a report shows one kind of result, such as ``✘ failed``, and what that result means.

    ``shape`` is a symbol that lets a reader tell the outcomes apart without colour.
    """

    word: str
    shape: str
    meaning: str


LEVEL_OUTCOMES = {
    Level.GPU: CellOutcome("gpu", "★", "right answers on a real GPU"),
    Level.CPU: CellOutcome("cpu", "●", "audited, and right answers on the CPU"),
    Level.AUDITED: CellOutcome("audited", "◐", "libraries load, and the kernels fit"),
    Level.BUILT: CellOutcome("built", "○", "contains what its lock lists"),
}
NO_LEVEL = CellOutcome("no level", "◇", "no check failed, but no level was reached")
_STATUS_OUTCOMES = {
    "failed": CellOutcome("failed", "✘", "a check failed"),
    "error": CellOutcome("error", "▲", "ended without a certificate"),
    "incompatible": CellOutcome("incompatible", "⊘", "cannot run on the target"),
    "planned": CellOutcome("not run", "?", "planned, and no result came back"),
}
LEGEND = (*LEVEL_OUTCOMES.values(), *_STATUS_OUTCOMES.values())


def get_level(cell: Cell) -> Level | None:
    """Return the verification level that the cell reached, such as ``cpu``, or None."""
    return cell.certificate.level if cell.certificate else None


def rank_level(cell: Cell) -> int:
    """Return the cell's verification level as a number, from 0 (no level) to 4 (``gpu``)."""
    level = get_level(cell)
    return list(Level).index(level) + 1 if level else 0


def get_outcome(cell: Cell) -> CellOutcome:
    """Return the word and symbol that reports show for the cell's result, and their meaning."""
    if cell.status != "passed":
        return _STATUS_OUTCOMES[cell.status]
    level = get_level(cell)
    return LEVEL_OUTCOMES[level] if level else NO_LEVEL
