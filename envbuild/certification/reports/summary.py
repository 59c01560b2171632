"""Summarise a whole run: as a verdict, as a line of text, and as JSON."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, get_args

from envbuild.certification.cell import Cell
from envbuild.certification.reports.baseline import (
    ChangeKind,
    compare_with_baseline,
    list_changed_ids,
    list_dropped_ids,
)
from envbuild.certification.reports.outcome import LEVEL_OUTCOMES, NO_LEVEL, get_outcome

RunVerdict = Literal["passed", "failed", "incomplete", "nothing passed"]


def judge_run(cells: Sequence[Cell]) -> RunVerdict:
    """Return whether a whole run passed, failed, is incomplete, or has no cell that passed.

    ``report --check`` exits with code 1 unless the verdict is ``passed``.
    """
    if any(cell.fails_the_run for cell in cells):
        return "failed"
    if any(cell.status == "planned" for cell in cells):
        return "incomplete"
    if any(cell.status == "passed" for cell in cells):
        return "passed"
    return "nothing passed"


def format_tally(cells: Sequence[Cell]) -> str:
    """Count the cells by status, as in ``12 passed (2 gpu, 10 cpu), 1 failed, 6 incompatible``."""
    statuses = Counter(cell.status for cell in cells)
    outcomes = Counter(get_outcome(cell) for cell in cells)
    levels = [
        f"{outcomes[level]} {level.word}"
        for level in (*LEVEL_OUTCOMES.values(), NO_LEVEL)
        if outcomes[level]
    ]
    required = sum(cell.status == "incompatible" and cell.required for cell in cells)
    incompatible = f"incompatible ({required} required)" if required else "incompatible"
    parts = (
        (statuses["passed"], f"passed ({', '.join(levels)})"),
        (statuses["failed"], "failed"),
        (statuses["error"], "error" if statuses["error"] == 1 else "errors"),
        (statuses["incompatible"], incompatible),
        (statuses["planned"], "not run"),
    )
    return ", ".join(f"{count} {words}" for count, words in parts if count) or "no cells"


def format_baseline_changes(cells: Sequence[Cell], baseline: Sequence[Cell]) -> str | None:
    """Count the cells that changed since an earlier run, or return None without a ``baseline``.

    An example is ``Since the baseline: 1 newly broken, 2 fixed``.
    """
    if not baseline:
        return None
    counts = Counter(change.kind for change in compare_with_baseline(cells, baseline).values())
    parts = [] if counts["newly broken"] else ["nothing newly broken"]
    parts += [f"{counts[kind]} {kind}" for kind in get_args(ChangeKind) if counts[kind]]
    dropped = list_dropped_ids(cells, baseline)
    if dropped:
        parts.append(f"{len(dropped)} no longer planned")
    return f"Since the baseline: {', '.join(parts)}"


def format_summary(cells: Sequence[Cell], baseline: Sequence[Cell]) -> str:
    """Return one line with the number of cells by status, and the changes since the baseline."""
    sentences = (format_tally(cells), format_baseline_changes(cells, baseline))
    return " ".join(f"{sentence}." for sentence in sentences if sentence)


def summarize_as_json(cells: Sequence[Cell], baseline: Sequence[Cell]) -> dict[str, object]:
    """Return the document that ``report --json`` prints.

    It has the cells, the verdict on the run, and the ids of the cells that changed since the
    baseline.
    """
    changes = compare_with_baseline(cells, baseline)
    document: dict[str, object] = {"cells": cells, "verdict": judge_run(cells)}
    for kind in get_args(ChangeKind):
        document[kind.replace(" ", "_")] = list_changed_ids(changes, kind)
    document["dropped"] = list_dropped_ids(cells, baseline)
    return document
