"""Print fields, tables, JSON and errors.

Results go to standard output, and everything else goes to standard error.
"""

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TextIO

from envbuild.util.errors import EnvbuildError

_ANSI_CODES = {"green": "32", "red": "31", "yellow": "33", "dim": "2", "bold": "1"}
_LABEL_WIDTH = 12
_MIN_TEXT_WIDTH = 30


def mask_control_characters(text: str) -> str:
    """Replace control characters, so that text from a log or index cannot control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def shorten_to_line(text: str, width: int) -> str:
    """Return the text on one line, cut off with an ellipsis if it is wider than ``width``."""
    text = mask_control_characters(" ".join(text.split()))
    return text if len(text) <= width else f"{text[: width - 3]}..."


def apply_style(text: str, style: str, stream: TextIO | None = None) -> str:
    """Return the text in a colour or style, if the stream is a terminal and NO_COLOR is unset."""
    if not (stream or sys.stdout).isatty() or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{_ANSI_CODES[style]}m{text}\x1b[0m"


def wrap_text(text: str, indent: int) -> str:
    """Wrap text to the terminal's width, and indent each line after the first by ``indent``.

    The caller prints the first ``indent`` columns of the first line. If standard output is a file
    or a pipe, the text stays on one line.
    """
    width = sys.maxsize
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns - indent, _MIN_TEXT_WIDTH)
    lines = textwrap.wrap(
        mask_control_characters(text), width, break_long_words=False, break_on_hyphens=False
    )
    return ("\n" + " " * indent).join(lines)


def print_json(value: object) -> None:
    """Print a value as an indented JSON document."""
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def print_utf8(text: str) -> None:
    """Print text as UTF-8 in any locale, because HTML and XML reports declare that encoding."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def print_field(label: str, text: str) -> None:
    """Print a bold label, and text that wraps beside it."""
    print(apply_style(label.ljust(_LABEL_WIDTH), "bold") + wrap_text(text, _LABEL_WIDTH))


def print_field_lines(label: str, lines: Iterable[str]) -> None:
    """Print several lines of text, with a bold label beside only the first line.

    If there are no lines, the label is not printed either.
    """
    for number, line in enumerate(lines):
        print_field("" if number else label, line)


def print_copyable_field(label: str, text: str) -> None:
    """Print a bold label and a command or path, which is never wrapped so that it can be copied."""
    print(apply_style(label.ljust(_LABEL_WIDTH), "bold") + mask_control_characters(text))


def print_warnings(warnings: Iterable[str]) -> None:
    """Print each warning on a new line, with the label "Warning"."""
    for warning in warnings:
        print_field("Warning", warning)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows with their columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padded = map(str.ljust, row, widths)
        print(mask_control_characters("  ".join(padded).rstrip()))


def report_error(error: EnvbuildError, as_json: bool) -> int:
    """Print an error on standard error, and also as JSON if requested. Return its exit code."""
    if as_json:
        print_json({"error": {"message": error.message, "hint": error.hint}})
    prefix = apply_style("error:", "red", sys.stderr)
    print(prefix, mask_control_characters(error.message), file=sys.stderr)
    if error.hint:
        print(mask_control_characters(error.hint), file=sys.stderr)
    return error.exit_code
