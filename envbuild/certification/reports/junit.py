"""JUnit XML, with one test case for each cell."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from envbuild.certification.cell import Cell
from envbuild.certification.reports import cell_text
from envbuild.certification.reports.baseline import Change, compare
from envbuild.certification.reports.outcome import outcome_of
from envbuild.certification.reports.safe_text import escape_invisible, one_line, start_of
from envbuild.model.certificate import Check

_MESSAGE_LIMIT = 1000


def render(cells: Sequence[Cell], baseline: Sequence[Cell]) -> str:
    changes = compare(cells, baseline)
    tags = [_tag(cell) for cell in cells]
    totals = {
        "name": "envbuild",
        "tests": str(len(cells)),
        "failures": str(tags.count("failure")),
        "errors": str(tags.count("error")),
        "skipped": str(tags.count("skipped")),
        "time": f"{sum(cell.seconds or 0 for cell in cells):.3f}",
    }
    root = Element("testsuites", totals)
    SubElement(root, "testsuite", totals).extend(_case(c, changes.get(c.id)) for c in cells)
    indent(root)
    # GitLab and Jenkins would take this marker as an order to publish the file that it names.
    body = tostring(root, encoding="unicode").replace("[[ATTACHMENT|", r"[[ATTACHMENT\x7c")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _tag(cell: Cell) -> str | None:
    # As a skipped test, a lost shard would look green.
    if cell.status in ("error", "planned"):
        return "error"
    if cell.fails_the_run:
        return "failure"
    return "skipped" if cell.status == "incompatible" else None


def _case(cell: Cell, change: Change | None) -> Element:
    # Jenkins reads every dot in a class name as the end of a package's name.
    target = one_line(cell_text.target_label(cell.target)).replace(".", "_")
    case = Element(
        "testcase", name=cell.id, classname=f"envbuild.{target}", time=f"{cell.seconds or 0:.3f}"
    )
    if tag := _tag(cell):
        result = SubElement(case, tag, message=_message(cell, change))
        if tag != "skipped":
            result.set("type", cell_text.cause(cell) or outcome_of(cell).word)
        result.text = _text(_trouble(cell, change))
    SubElement(case, "system-out").text = _text(_account(cell, change))
    return case


def _message(cell: Cell, change: Change | None) -> str:
    words = outcome_of(cell).word + (f", {change}" if change else "")
    reason = cell_text.reason(cell)
    return start_of(one_line(f"{words}: {reason}" if reason else words), _MESSAGE_LIMIT)


def _trouble(cell: Cell, change: Change | None) -> Iterator[str]:
    """Whole in itself, since many reporters show neither the message nor the output."""
    yield one_line(cell_text.title(cell))
    yield from [f"Baseline: {change}"] if change else []
    yield cell_text.reason(cell)
    for check in cell_text.checks(cell, "failed"):
        yield from _check(check)
    if cell.status == "error" and cell.log:
        yield cell.log
    yield from _commands(cell)


def _account(cell: Cell, change: Change | None) -> Iterator[str]:
    yield one_line(cell_text.title(cell))
    yield from (f"{label}: {text}" for label, text in cell_text.facts(cell, change))
    for check in cell_text.checks(cell):
        yield from _check(check)
    yield from (f"{label}: {text}" for label, text in cell_text.caveats(cell))
    yield from _commands(cell)
    yield from ("Log:", cell.log) if cell.log else ()


def _check(check: Check) -> Iterator[str]:
    cause = f" [{check.cause}]" if check.cause else ""
    yield f"{check.status:8} {one_line(check.name)}: {check.detail}{cause}"
    yield from [f"$ {check.command}"] if check.command else []
    yield from [check.output] if check.output else []


def _commands(cell: Cell) -> Iterator[str]:
    return (f"{label}: {command}" for label, command in cell_text.commands(cell))


def _text(lines: Iterator[str]) -> str:
    return escape_invisible("\n".join(lines))
