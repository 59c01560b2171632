"""Text that stays text in GitHub's Markdown."""

import re
from collections.abc import Iterable

from envbuild.certification.reports.safe_text import end_of, escape_invisible, one_line, start_of

_LINE_LIMIT = 500
_BLOCK_LIMIT = 4000
# Backslashes do not stop GitHub from linking mentions, addresses and commits, and code does.
# So only what is plainly prose stays outside a code span.
_PROSE = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9 ,;()'-]|[.:](?= |\Z)|(?<=\w)[._](?=\d))*(?<! )")
_LINKED = re.compile(r"www\.|gh-\d|[0-9a-f]{7}|\A\d+[.)](?: |\Z)", re.IGNORECASE)


def inline(text: str) -> str:
    text = start_of(one_line(text), _LINE_LIMIT)
    if not text or (_PROSE.fullmatch(text) and not _LINKED.search(text)):
        return text
    text, fence = _fenced(text, 1)
    return f"{fence} {text} {fence}" if {text[0], text[-1]} & {"`", " "} else fence + text + fence


def block(text: str, limit: int | None = _BLOCK_LIMIT) -> str:
    text = escape_invisible(text).rstrip("\n")
    text, fence = _fenced(end_of(text, limit or len(text)), 3)
    return f"{fence}text\n{text}\n{fence}"


def table_row(cells: Iterable[str]) -> str:
    """From cells that are Markdown already."""
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def table_head(*cells: str) -> str:
    return f"{table_row(cells)}\n{'|---' * len(cells)}|"


def _fenced(text: str, shortest: int) -> tuple[str, str]:
    # GitHub's parser does not count a very long run of backticks, so no fence could hold one.
    text = re.sub("`{64,}", lambda run: f"({len(run[0])} backticks)", text)
    longest = max(map(len, re.findall("`+", text)), default=0)
    return text, "`" * max(shortest, longest + 1)
