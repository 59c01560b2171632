"""Choosing part of a plan: a shard, or cells by name."""

import heapq
import math
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, Self

from envbuild.certification.cell import MAX_CELLS, Cell
from envbuild.certification.plan.build_matrix import ImageGroup, Plan
from envbuild.matrix.versions import version
from envbuild.util.errors import BadInputError, did_you_mean, quoted


class Shard(NamedTuple):
    number: int
    """From 1."""
    of: int

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_CELLS:
            raise BadInputError(
                f"--shard {quoted(text)} is not a shard.",
                f"Write I/N, like 1/3: I counts from 1 to N, and N is at most {MAX_CELLS:,}.",
            )
        return cls(int(found[1]), int(found[2]))


def match_cell_ids(plan: Plan, patterns: Sequence[str]) -> set[str]:
    """The ids that match."""
    ids, chosen = [cell.id for cell in plan.cells], set[str]()
    for pattern in (pattern.strip().lower() for pattern in patterns):
        if not (matching := [name for name in ids if fnmatchcase(name, pattern)]):
            hint = did_you_mean(pattern, ids) if len(ids) <= 30 else "--dry-run lists the cells."
            raise BadInputError(f"No cell is called {quoted(pattern)}.", hint)
        chosen.update(matching)
    return chosen


def select_shard_ids(plan: Plan, wanted: Shard) -> set[str]:
    """An equal share of the images, as one run of neighbours that have layers in common.

    The cells that need no image go to whichever shard has the fewest cells.
    """
    rows: dict[str, list[Cell]] = {}
    for cell in plan.cells:
        rows.setdefault(cell.row, []).append(cell)
    if any(group.request is None for group in plan.groups):
        work = [[cell] for cell in plan.cells]
    else:
        ordered = dict.fromkeys(g.cells[0].row for g in sorted(plan.groups, key=_layers))
        work = [rows[row] for row in ordered]
    if len(work) < wanted.of:
        edges = list(range(wanted.of + 1))
    else:
        edges = [math.ceil(len(work) * number / wanted.of) for number in range(wanted.of + 1)]
    shares = [
        [cell.id for cells in work[edges[number] : edges[number + 1]] for cell in cells]
        for number in range(wanted.of)
    ]
    taken = {name for share in shares for name in share}
    sizes = sorted((len(share), number) for number, share in enumerate(shares))
    for cell in plan.cells:
        if cell.id not in taken:
            size, number = sizes[0]
            shares[number].append(cell.id)
            heapq.heapreplace(sizes, (size + 1, number))
    return set(shares[wanted.number - 1])


def _layers(group: ImageGroup) -> tuple[object, ...]:
    """As an image's layers lie, as far as its stack tells before there is a lock."""
    stack = group.cells[0].stack
    assert stack
    cuda, cudnn, python = (version(v or "0") for v in (stack.cuda, stack.cudnn, stack.python))
    return cuda, cudnn, python, [version(release) for release in stack.frameworks.values()]


def restrict_plan(plan: Plan, ids: set[str]) -> Plan:
    groups = (g._replace(cells=tuple(c for c in g.cells if c.id in ids)) for g in plan.groups)
    cells = tuple(cell for cell in plan.cells if cell.id in ids)
    return Plan(cells, tuple(group for group in groups if group.cells), plan.notes)


named = match_cell_ids  # ALIAS
shard = select_shard_ids  # ALIAS
only = restrict_plan  # ALIAS
