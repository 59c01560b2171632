"""Which workers may have which cells. Dask chooses among them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from envbuild.certification.cell import Cell
from envbuild.certification.run.gpu_scheduling import answers_for
from envbuild.model.target import Machine


class Member(NamedTuple):
    gpus: Sequence[Machine]
    jobs: int = 1


Workers = Mapping[str, Member]
"""By address."""


class Batch(NamedTuple):
    cells: tuple[Cell, ...]
    workers: frozenset[str]


def matching(cell: Cell, workers: Workers) -> frozenset[str]:
    return frozenset(
        address
        for address, member in workers.items()
        if any(answers_for(cell.target, g) for g in member.gpus)
    )


def batches(cells: Sequence[Cell], workers: Workers) -> list[Batch]:
    """One image's cells. Those that match no worker go where it is built anyway."""
    by_workers: dict[frozenset[str], list[Cell]] = {}
    for cell in cells:
        by_workers.setdefault(matching(cell, workers), []).append(cell)
    if len(by_workers) > 1 and (anywhere := by_workers.pop(frozenset(), None)):
        by_workers[max(by_workers, key=len)] += anywhere
    return [
        Batch(tuple(some), addresses or frozenset(workers))
        for addresses, some in by_workers.items()
    ]
