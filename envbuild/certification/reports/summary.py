"""A whole run in a word, in a line, and for scripts."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, get_args

from envbuild.certification.cell import Cell
from envbuild.certification.reports.baseline import Kind, compare, dropped, having
from envbuild.certification.reports.outcome import LEVELS, NO_LEVEL, outcome_of

Verdict = Literal["passed", "failed", "incomplete", "nothing passed"]


def judge_run(cells: Sequence[Cell]) -> Verdict:
    if any(cell.fails_the_run for cell in cells):
        return "failed"
    if any(cell.status == "planned" for cell in cells):
        return "incomplete"
    return "passed" if any(cell.status == "passed" for cell in cells) else "nothing passed"


def format_tally(cells: Sequence[Cell]) -> str:
    """``12 passed (2 gpu, 10 cpu), 1 failed, 6 incompatible``."""
    counts = Counter(cell.status for cell in cells)
    outcomes = Counter(outcome_of(cell) for cell in cells)
    levels = [f"{outcomes[o]} {o.word}" for o in (*LEVELS.values(), NO_LEVEL) if outcomes[o]]
    required = sum(cell.status == "incompatible" and cell.required for cell in cells)
    parts = (
        (counts["passed"], f"passed ({', '.join(levels)})"),
        (counts["failed"], "failed"),
        (counts["error"], "error" if counts["error"] == 1 else "errors"),
        (counts["incompatible"], "incompatible" + (f" ({required} required)" if required else "")),
        (counts["planned"], "not run"),
    )
    return ", ".join(f"{count} {words}" for count, words in parts if count) or "no cells"


def since(cells: Sequence[Cell], baseline: Sequence[Cell]) -> str | None:
    """``Since the baseline: 1 newly broken, 2 fixed``."""
    if not baseline:
        return None
    counts = Counter(change.kind for change in compare(cells, baseline).values())
    parts = [] if counts["newly broken"] else ["nothing newly broken"]
    parts += [f"{counts[kind]} {kind}" for kind in get_args(Kind) if counts[kind]]
    if gone := dropped(cells, baseline):
        parts.append(f"{len(gone)} no longer planned")
    return f"Since the baseline: {', '.join(parts)}"


def format_summary(cells: Sequence[Cell], baseline: Sequence[Cell]) -> str:
    return " ".join(f"{part}." for part in (format_tally(cells), since(cells, baseline)) if part)


def summarize_as_json(cells: Sequence[Cell], baseline: Sequence[Cell]) -> dict[str, object]:
    changes = compare(cells, baseline)
    return {
        "cells": cells,
        "verdict": judge_run(cells),
        **{kind.replace(" ", "_"): having(kind, changes) for kind in get_args(Kind)},
        "dropped": dropped(cells, baseline),
    }


verdict = judge_run  # ALIAS
tally = format_tally  # ALIAS
sentence = format_summary  # ALIAS
document = summarize_as_json  # ALIAS
