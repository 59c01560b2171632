"""Where a report goes."""

import sys
from pathlib import Path

from envbuild.certification.reports.safe_text import escape_invisible


def show(text: str) -> None:
    """On standard output, in UTF-8 whatever the locale, since the formats say so."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def name_of(path: Path | None) -> str | None:
    """A file's name need not be valid UTF-8, and JSON must be."""
    return escape_invisible(str(path)) if path else None
