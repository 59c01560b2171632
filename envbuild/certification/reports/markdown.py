"""Markdown for a job summary."""

from collections import Counter
from collections.abc import Iterator, Sequence

from envbuild.certification.cell import Cell
from envbuild.certification.reports import cell_text, summary
from envbuild.certification.reports.baseline import Change, compare, having
from envbuild.certification.reports.grid import Row, lay_out
from envbuild.certification.reports.markdown_escape import block, inline, table_head, table_row
from envbuild.certification.reports.outcome import LEGEND, outcome_of
from envbuild.certification.reports.safe_text import counted

Changes = dict[str, Change]

# Bytes for each section. Three large and four small stay under GitHub's limit of 1 MiB.
_LARGE = 270_000
_SMALL = 45_000


def render(cells: Sequence[Cell], baseline: Sequence[Cell]) -> str:
    changes = compare(cells, baseline)
    broke = set(having("newly broken", changes))
    trouble = [cell for cell in cells if cell.fails_the_run or cell.id in broke]
    trouble.sort(key=lambda cell: cell.id not in broke)
    rest = [cell for cell in cells if not cell.fails_the_run and cell.id not in broke]
    lost = [cell for cell in rest if cell.status == "planned"]
    unfit = [cell for cell in rest if cell.status == "incompatible"]
    changed = [cell for cell in rest if cell.status == "passed" and cell.id in changes]
    changed.sort(key=lambda cell: changes[cell.id].kind != "lower level")
    details = ["\n\n".join(_details(cell, changes.get(cell.id))) + "\n" for cell in trouble]
    sections = (
        f"## envbuild: {summary.judge_run(cells)}",
        summary.format_summary(cells, baseline),
        _listing("Failures", trouble, changes, _LARGE),
        _listing("Not run", lost, changes, _SMALL),
        _grid(cells, changes),
        _section("Failures in detail", "", details, "cell", _LARGE),
        _listing("Other changes since the baseline", changed, changes, _SMALL),
        _listing("Incompatible", unfit, changes, _SMALL),
        _caveats(cells),
    )
    return "\n\n".join(section for section in sections if section) + "\n"


def _section(title: str, head: str, items: Sequence[str], noun: str, room: int) -> str:
    """As many items as there is room for, and a count of the others."""
    if not items:
        return ""
    room -= len(head.encode())
    kept = []
    for item in items:
        if (size := len(item.encode()) + 1) <= room:
            kept.append(item)
            room -= size
    parts = [f"### {title}", "\n".join([head, *kept]).strip("\n") if kept else ""]
    if missing := len(items) - len(kept):
        parts.append(f"**Left out for size: {counted(missing, noun)}.** The HTML report has all.")
    return "\n\n".join(part for part in parts if part)


def _listing(title: str, cells: Sequence[Cell], changes: Changes, room: int) -> str:
    rows = [
        table_row(
            (
                inline(cell_text.row_label(cell)),
                inline(cell_text.target_label(cell.target)),
                _result(cell, changes.get(cell.id)),
                inline(cell_text.reason(cell)),
            )
        )
        for cell in cells
    ]
    return _section(title, table_head("Stack", "Target", "Result", "Why"), rows, "cell", room)


def _result(cell: Cell, change: Change | None) -> str:
    outcome = outcome_of(cell)
    text = f"{outcome.shape} {outcome.word}"
    text = f"**{text}**" if cell.fails_the_run or cell.status == "planned" else text
    if remarks := cell_text.remarks(cell):
        text += f" ({', '.join(map(inline, remarks))})"
    if change:
        text += f", **{change}**" if change.kind == "newly broken" else f", {change}"
    return text


def _grid(cells: Sequence[Cell], changes: Changes) -> str:
    columns, rows = lay_out(cells)
    labels = (inline(column.label) + " (required)" * column.required for column in columns)
    legend = " · ".join(f"{o.shape} **{o.word}**: {o.meaning}" for o in LEGEND)
    head = f"{legend}\n\n{table_head('Stack', *labels)}"
    lines = [table_row(_grid_row(row, changes)) for row in rows]
    return _section("Stacks by targets", head, lines, "row", _LARGE)


def _grid_row(row: Row, changes: Changes) -> Iterator[str]:
    yield _lines(inline(row.label), inline(row.stack))
    for slot in row.slots:
        yield _lines(
            *(_lines(_result(c, changes.get(c.id)), inline(row.own_stack(c))) for c in slot)
        )


def _lines(*lines: str) -> str:
    return "<br>".join(line for line in lines if line)


def _details(cell: Cell, change: Change | None) -> Iterator[str]:
    yield f"#### {outcome_of(cell).shape} {inline(cell_text.title(cell))}"
    facts = [("Cell", cell.id), *cell_text.facts(cell, change)]
    yield "\n".join(f"- {label}: {inline(text)}" for label, text in facts)
    failed = cell_text.checks(cell, "failed")
    for check in failed:
        yield f"**Failed:** {inline(check.name)}: {inline(check.detail)}"
        yield from [f"It runs {inline(check.command)}"] if check.command else []
        yield from [block(check.output)] if check.output else []
    if not failed:
        yield from (block(text) for text in (cell.reason, cell.log) if text)
    for label, command in cell_text.commands(cell):
        yield f"{label}:\n\n{block(command)}"


def _caveats(cells: Sequence[Cell]) -> str:
    counts = Counter(caveat for cell in cells for caveat in dict.fromkeys(_caveats_of(cell)))
    rows = [
        table_row((kind, inline(text), str(count)))
        for (kind, text), count in sorted(counts.items(), key=lambda item: item[0][0])
    ]
    head = table_head("Kind", "What", "Cells")
    return _section("Not tested, skipped and warnings", head, rows, "line", _SMALL)


def _caveats_of(cell: Cell) -> Iterator[tuple[str, str]]:
    yield from cell_text.caveats(cell)
    for check in cell_text.checks(cell):
        if check.status in ("warning", "skipped"):
            yield check.status.capitalize(), f"{check.name}: {check.detail}"
