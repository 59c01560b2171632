"""Choose a report's format, and render the report in it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, cast, get_args

from envbuild.certification.cell import Cell
from envbuild.certification.reports.html import render_html
from envbuild.certification.reports.junit import render_junit
from envbuild.certification.reports.markdown import render_markdown

ReportFormat = Literal["html", "junit", "markdown"]

_RENDERERS = {"html": render_html, "junit": render_junit, "markdown": render_markdown}
_FORMAT_BY_SUFFIX: dict[str, ReportFormat] = {".html": "html", ".htm": "html", ".xml": "junit"}


def render_report(
    report_format: ReportFormat, cells: Sequence[Cell], baseline: Sequence[Cell] = ()
) -> str:
    """Return the text of a report, to be saved as UTF-8. The cells' ids must be unique.

    ``baseline`` holds the cells of an earlier run. If it is given, the report marks what changed.
    """
    return _RENDERERS[report_format](cells, baseline)


def choose_format(name: str | None, file: Path | None) -> ReportFormat:
    """Return the format that ``name`` (the value of ``--format``) names.

    If it is not given, choose by the suffix of the output file, and default to Markdown.
    """
    for report_format in get_args(ReportFormat):
        if report_format == name:
            return cast(ReportFormat, report_format)
    suffix = file.suffix.lower() if file else ""
    return _FORMAT_BY_SUFFIX.get(suffix, "markdown")
