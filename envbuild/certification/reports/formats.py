"""The formats of a report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from envbuild.certification.cell import Cell
from envbuild.certification.reports import html, junit, markdown

Format = Literal["html", "junit", "markdown"]

_WRITERS = {"html": html.render, "junit": junit.render, "markdown": markdown.render}
_SUFFIXES: dict[str, Format] = {".html": "html", ".htm": "html", ".xml": "junit"}


def render_report(name: Format, cells: Sequence[Cell], baseline: Sequence[Cell] = ()) -> str:
    """The whole report, to be saved as UTF-8. Each id must occur once in ``cells``."""
    return _WRITERS[name](cells, baseline)


def choose_format(name: str | None, file: Path | None) -> Format:
    """The format named, or else the one that the file's suffix implies."""
    known: tuple[Format, ...] = get_args(Format)
    implied = _SUFFIXES.get(file.suffix.lower() if file else "", "markdown")
    return next((one for one in known if one == name), implied)


render = render_report  # ALIAS
choose = choose_format  # ALIAS
