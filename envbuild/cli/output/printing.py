"""Printing: results on standard output, everything else on standard error."""

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import TextIO

from envbuild.util.errors import EnvbuildError

_COLOURS = {"green": "32", "red": "31", "yellow": "33", "dim": "2", "bold": "1"}
_LABEL_WIDTH = 12


def plain(text: str) -> str:
    """Text from a log, an index or an image, unable to steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def one_line(text: str, width: int) -> str:
    text = plain(" ".join(text.split()))
    return text if len(text) <= width else f"{text[: width - 3]}..."


def paint(text: str, colour: str, stream: TextIO | None = None) -> str:
    if not (stream or sys.stdout).isatty() or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"


def print_json(value: object) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def wrapped(text: str, indent: int) -> str:
    """Text that follows a label of this width: folded on a terminal, and whole in a file."""
    width = shutil.get_terminal_size().columns - indent if sys.stdout.isatty() else sys.maxsize
    lines = textwrap.wrap(
        plain(text), max(width, 30), break_long_words=False, break_on_hyphens=False
    )
    return ("\n" + " " * indent).join(lines)


def field(label: str, text: str) -> None:
    print(paint(label.ljust(_LABEL_WIDTH), "bold") + wrapped(text, _LABEL_WIDTH))


def command(label: str, text: str) -> None:
    """As :func:`field`, but never folded, so that it can be copied."""
    print(paint(label.ljust(_LABEL_WIDTH), "bold") + plain(text))


def table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(plain("  ".join(map(str.ljust, row, widths)).rstrip()))


def report_error(error: EnvbuildError, as_json: bool) -> int:
    """Print an error, and return its exit code."""
    if as_json:
        print_json({"error": {"message": error.message, "hint": error.hint}})
    print(paint("error:", "red", sys.stderr), plain(error.message), file=sys.stderr)
    if error.hint:
        print(plain(error.hint), file=sys.stderr)
    return error.exit_code
