"""One answer for each cell, from any number of shards and machines."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from envbuild.certification.cell import Cell
from envbuild.certification.reports.outcome import height

# An error says nothing about the stack, so another machine's certificate replaces it.
_PRECEDENCE = ("planned", "incompatible", "error", "passed", "failed")


def merge(runs: Iterable[Sequence[Cell]]) -> list[Cell]:
    """In the order of the plan. The order of ``runs`` makes no difference."""
    return [max(answers, key=_weight) for answers in _by_id(runs).values()]


def _by_id(runs: Iterable[Sequence[Cell]]) -> dict[str, list[Cell]]:
    answers = defaultdict(list)
    for run in sorted(runs, key=lambda run: (-len(run), [cell.id for cell in run])):
        for cell in run:
            answers[cell.id].append(cell)
    return answers


def _weight(cell: Cell) -> tuple[int, bool, int, str, bytes]:
    return (
        _PRECEDENCE.index(cell.status),
        cell.fails_the_run,
        height(cell),
        str(cell.finished or ""),
        msgspec.json.encode(cell),
    )
