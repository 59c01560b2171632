"""Render a report as one self-contained HTML page, from the files in ``templates/report``."""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import get_args

import jinja2
from markupsafe import Markup

from envbuild.certification.cell import Cell
from envbuild.certification.reports import cell_text, summary
from envbuild.certification.reports.baseline import ChangeKind, compare_with_baseline
from envbuild.certification.reports.grid import lay_out_grid
from envbuild.certification.reports.outcome import LEGEND, get_outcome
from envbuild.certification.reports.safe_text import escape_invisible, escape_to_one_line
from envbuild.util.resources import data_path


def render_html(cells: Sequence[Cell], baseline: Sequence[Cell]) -> str:
    """Return the HTML report, which makes no network request when it is opened."""
    style = _read_asset("page.css")
    script = _read_asset("page.js")
    # The browser may use the page's own style and script, and nothing else.
    security_policy = (
        f"default-src 'none'; style-src {_hash_for_policy(style)}; "
        f"script-src {_hash_for_policy(script)}; img-src data:; base-uri 'none'; form-action 'none'"
    )
    changes = compare_with_baseline(cells, baseline)
    change_counts = {}
    if baseline:
        counts = Counter(change.kind for change in changes.values())
        change_counts = {kind: counts[kind] for kind in get_args(ChangeKind)}
    return _load_template().render(
        style=style,
        script=script,
        security_policy=security_policy,
        cells=cells,
        grid=lay_out_grid(cells),
        changes=changes,
        verdict=summary.judge_run(cells),
        tally=summary.format_tally(cells),
        baseline_summary=summary.format_baseline_changes(cells, baseline),
        outcome_counts=dict.fromkeys(LEGEND, 0) | Counter(map(get_outcome, cells)),
        change_counts=change_counts,
    )


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data_path("templates") / "report"),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        finalize=_escape_value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(cell_text=cell_text, get_outcome=get_outcome)
    environment.filters.update(one_line=escape_to_one_line, search_text=_format_search_text)
    return environment.get_template("page.html.j2")


def _escape_value(value: object) -> object:
    """Escape the invisible characters in a value. Jinja calls this on each value that it prints."""
    return value if isinstance(value, Markup) else escape_invisible(str(value))


def _format_search_text(cell: Cell) -> str:
    """Return the text that the page's search box matches a query against, for one cell."""
    words = [cell.id, cell_text.format_title(cell), str(cell.stack or ""), get_outcome(cell).word]
    words += [cell.reason or "", *cell_text.list_remarks(cell)]
    words += [check.name for check in cell_text.list_checks(cell, "failed")]
    return " ".join(words)


def _read_asset(name: str) -> Markup:
    return Markup((data_path("templates") / "report" / name).read_text(encoding="utf-8"))


def _hash_for_policy(source: str) -> str:
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
