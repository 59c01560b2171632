"""Cells, as people and CI systems read them."""

import json
from collections.abc import Sequence

from envbuild.certification.cell import Cell
from envbuild.cli.output import printing
from envbuild.util.errors import BadInputError

_GITHUB_JOBS = 256


def result_of(cell: Cell) -> str:
    """``passed, cpu``."""
    level = cell.certificate and cell.status == "passed" and cell.certificate.level
    required = cell.status == "incompatible" and cell.required
    own = [c for c in cell.certificate.checks if c.command] if cell.certificate else []
    skipped = (count := sum(check.status == "skipped" for check in own)) and f"{count} skipped"
    words = (cell.status, level, required and "required", skipped, cell.resumed and "kept")
    return ", ".join(word for word in words if word)


def show_cells(cells: Sequence[Cell]) -> None:
    rows = [(cell.id, result_of(cell), _about(cell)) for cell in cells]
    widths = [max((len(row[column]) for row in rows), default=0) + 2 for column in (0, 1)]
    for cell, (name, result, about) in zip(cells, rows, strict=True):
        colour = "red" if cell.fails_the_run else "green" if cell.status == "passed" else "dim"
        start = name.ljust(widths[0]) + printing.paint(result.ljust(widths[1]), colour)
        print(start + printing.wrapped(about, sum(widths)))


def _about(cell: Cell) -> str:
    if cell.reason:
        return f"{cell.reason} [{cell.cause}]" if cell.cause else cell.reason
    return str(cell.stack or cell.row)


def github_matrix(cells: Sequence[Cell]) -> str:
    """A job for each cell that can run, or that must fail the run. On one line, for an output."""
    jobs = [
        {
            "id": cell.id,
            "stack": cell.row,
            "gpu": (cell.target and cell.target.gpu) or "",
            "driver": (cell.target and cell.target.driver) or "",
        }
        for cell in cells
        if cell.status == "planned" or cell.fails_the_run
    ]
    if len(jobs) > _GITHUB_JOBS:
        raise BadInputError(
            f"The plan has {len(jobs):,} jobs, and a GitHub Actions matrix takes {_GITHUB_JOBS}.",
            "Use --shard I/N in N jobs instead.",
        )
    return json.dumps({"include": jobs}, separators=(",", ":"))
