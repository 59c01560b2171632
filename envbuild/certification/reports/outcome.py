"""What became of a cell, in one word and one shape."""

from typing import NamedTuple

from envbuild.certification.cell import Cell
from envbuild.model.certificate import Level


class Outcome(NamedTuple):
    word: str
    shape: str
    meaning: str


LEVELS = {
    Level.GPU: Outcome("gpu", "★", "right answers on a real GPU"),
    Level.CPU: Outcome("cpu", "●", "audited, and right answers on the CPU"),
    Level.AUDITED: Outcome("audited", "◐", "libraries load, and the kernels fit"),
    Level.BUILT: Outcome("built", "○", "holds what its lock names"),
}
NO_LEVEL = Outcome("no level", "◇", "no check failed, and no level was earned")
_OTHERS = {
    "failed": Outcome("failed", "✘", "a check failed"),
    "error": Outcome("error", "▲", "no certificate could be had"),
    "incompatible": Outcome("incompatible", "⊘", "cannot run there"),
    "planned": Outcome("not run", "?", "planned, and no result came back"),
}
LEGEND = (*LEVELS.values(), *_OTHERS.values())


def level_of(cell: Cell) -> Level | None:
    return cell.certificate.level if cell.certificate else None


def height(cell: Cell) -> int:
    """Its level as a number, from 0 for none."""
    level = level_of(cell)
    return list(Level).index(level) + 1 if level else 0


def outcome_of(cell: Cell) -> Outcome:
    if cell.status != "passed":
        return _OTHERS[cell.status]
    level = level_of(cell)
    return LEVELS[level] if level else NO_LEVEL
