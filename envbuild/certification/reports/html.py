"""One HTML page that needs nothing else."""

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
from envbuild.certification.reports.baseline import Kind, compare
from envbuild.certification.reports.grid import lay_out
from envbuild.certification.reports.outcome import LEGEND, outcome_of
from envbuild.certification.reports.safe_text import escape_invisible, one_line
from envbuild.util.resources import data_path


def render(cells: Sequence[Cell], baseline: Sequence[Cell]) -> str:
    style, script = _asset("page.css"), _asset("page.js")
    changes = compare(cells, baseline)
    kinds = Counter(change.kind for change in changes.values())
    return _template().render(
        style=style,
        script=script,
        policy=_policy(style, script),
        cells=cells,
        grid=lay_out(cells),
        changes=changes,
        verdict=summary.judge_run(cells),
        tally=summary.format_tally(cells),
        since=summary.since(cells, baseline),
        legend=dict.fromkeys(LEGEND, 0) | Counter(map(outcome_of, cells)),
        kinds={kind: kinds[kind] for kind in get_args(Kind) if baseline},
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data_path("templates") / "report"),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(describe=cell_text, outcome_of=outcome_of)
    environment.filters.update(one_line=one_line, keywords=_keywords)
    return environment.get_template("page.html.j2")


def _shown(value: object) -> object:
    """Every value passes through here, so that no template can forget to."""
    return value if isinstance(value, Markup) else escape_invisible(str(value))


def _keywords(cell: Cell) -> str:
    """What the text filter searches."""
    words = [cell.id, cell_text.title(cell), str(cell.stack or ""), outcome_of(cell).word]
    words += [cell.reason or "", *cell_text.remarks(cell)]
    words += [check.name for check in cell_text.checks(cell, "failed")]
    return " ".join(words)


def _asset(name: str) -> Markup:
    return Markup((data_path("templates") / "report" / name).read_text(encoding="utf-8"))


def _policy(style: str, script: str) -> str:
    """Allows the page's own style and script, and no request."""
    return (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
