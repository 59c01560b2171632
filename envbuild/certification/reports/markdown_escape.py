"""Put untrusted text into GitHub's Markdown, so that it adds no formatting, links or mentions."""

import re
from collections.abc import Iterable

from envbuild.certification.reports.safe_text import (
    escape_invisible,
    escape_to_one_line,
    keep_end,
    keep_start,
)

_MAX_INLINE_LENGTH = 500
_MAX_BLOCK_LENGTH = 4000
# GitHub links mentions, addresses and commits even after a backslash, but not in a code span.
# So only text that is plainly prose stays outside of one.
_PROSE = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9 ,;()'-]|[.:](?= |\Z)|(?<=\w)[._](?=\d))*(?<! )")
# Prose that would still become a link to a site, an issue or a commit, or a numbered list.
_SPECIAL_PROSE = re.compile(r"www\.|gh-\d|[0-9a-f]{7}|\A\d+[.)](?: |\Z)", re.IGNORECASE)


def escape_inline(text: str) -> str:
    """Return text as one line of Markdown: unchanged if it is plain prose, or else as code."""
    text = keep_start(escape_to_one_line(text), _MAX_INLINE_LENGTH)
    if not text or (_PROSE.fullmatch(text) and not _SPECIAL_PROSE.search(text)):
        return text
    text, fence = _choose_fence(text, min_length=1)
    if text.startswith(("`", " ")) or text.endswith(("`", " ")):
        # Markdown removes one space from each end of a code span.
        text = f" {text} "
    return fence + text + fence


def code_block(text: str, limit: int | None = _MAX_BLOCK_LENGTH) -> str:
    """Return a fenced code block with the last ``limit`` characters of the text."""
    text = escape_invisible(text).rstrip("\n")
    if limit:
        text = keep_end(text, limit)
    text, fence = _choose_fence(text, min_length=3)
    return f"{fence}text\n{text}\n{fence}"


def table_row(columns: Iterable[str]) -> str:
    """Return a table row from columns that are already Markdown."""
    return "| " + " | ".join(column.replace("|", r"\|") for column in columns) + " |"


def table_head(*titles: str) -> str:
    """Return the two lines that start a table."""
    return f"{table_row(titles)}\n{'|---' * len(titles)}|"


def _choose_fence(text: str, min_length: int) -> tuple[str, str]:
    """Choose the backticks to put around a text, so that Markdown shows it as code.

    Return the text and that fence. The fence has at least ``min_length`` backticks, and more than
    any run of backticks in the text. In the returned text, a run of 64 or more is replaced by a
    description.
    """
    # GitHub's parser does not count a very long run of backticks, so no fence could enclose one.
    text = re.sub("`{64,}", lambda run: f"({len(run[0])} backticks)", text)
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    return text, "`" * max(min_length, longest_run + 1)
