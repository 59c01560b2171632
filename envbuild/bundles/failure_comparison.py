"""Decide whether two failures are the same, ignoring what differs between runs and machines."""

import difflib
import re

from envbuild.bundles.failure import MAX_LINE_LENGTH, split_terminal_lines
from envbuild.bundles.record import CommandResult
from envbuild.bundles.redaction import SECRET_PLACEHOLDER, USER_PLACEHOLDER

_MIN_SIMILARITY = 0.6
_PLACEHOLDER = re.compile(rf"{USER_PLACEHOLDER}|(?<!\*){re.escape(SECRET_PLACEHOLDER)}(?!\*)")
_QUOTED_NAME = re.compile(r"['\"`]([\w.]+)['\"`]")
_PATH = re.compile(
    r"(?:(?<![\w.])\.{0,2}|~|\b[A-Z]:)[/\\][^\s'\"(),:;]+"
    r"|(?<![\w./+-])[\w.-]++(?:/[\w.+-]+)+\.\w+\b"
)
# Each pattern is replaced in turn, after the paths.
_VARYING_DETAILS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # The "Did you mean" hints of newer Pythons, line numbers, and a progress bar's speed.
        (r"[.,]? Did you (mean|forget).*", ""),
        (r"(<path>[\w.+-]*:|line )\d+", r"\1"),
        (r"\[[\d:]+<[\d:?]+, +[\d.?]+ ?\w*/\w+", "[<time>"),
        # Memory addresses, hashes, UUIDs, network addresses and temporary names.
        (r"\b0x[0-9a-fA-F]{5,}\b|(?<![.\w])(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{12,}\b", "<address>"),
        (r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-(?:<address>|[0-9a-f]{12})", "<id>"),
        (r"\b(?:\d{1,3}\.){3}\d{1,3}:\d+|(?<=localhost):\d+", "<address>"),
        (r"\btmp[\w-]{6,}", "<path>"),
        # Dates, times of day, Unix times and durations.
        (r"\b(Mon|Tue|Wed|Thu|Fri|Sat|Sun),? (\w{3} +\d+|\d+ \w{3} \d{4})", ""),
        (r"\b\d{4}[-/]\d\d[-/]\d\dT?|\b[IWEF]\d{4}(?:\d{4})? ", ""),
        (r"\b\d?\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d| +\d+\b)?", "<time>"),
        (r"(?<![.\w])1[6-9]\d{8}(?:\d{3})*(?:\.\d+)?\b", "<time>"),
        (r"\b\d+(?:\.\d+)?(?:e-\d+)? ?(?:[mnuµ]?s|secs?|(?:milli)?seconds?|minutes?)\b", "<time>"),
        # Sizes, and the numbers of processes and devices.
        (r"\b\d+(?:\.\d+)? ?(?:[KMGT]i?B|bytes)\b", "<size>"),
        (r"(?i)\b(pid|process|thread|rank|gpu|cuda|port)(\W{0,3}|\(s\) )\d+\b(?!\.\d)", r"\1"),
    )
]


def is_same_failure(recorded: CommandResult, replayed: CommandResult) -> bool:
    """Return whether the exit codes and errors match, apart from times, addresses and the like."""
    if (recorded.exit_code, recorded.timed_out) != (replayed.exit_code, replayed.timed_out):
        return False
    return is_same_output(recorded.error or "", replayed.error or "")


def is_similar_failure(first: CommandResult, second: CommandResult) -> bool:
    """Return whether two failures are the same, even if the error is worded a little differently.

    ``bisect`` needs this, because the releases of a package may reword the same error.
    """
    if is_same_failure(first, second):
        return True
    if first.exit_code != second.exit_code or not (first.error and second.error):
        return False
    first_type, _, first_message = _normalize_line(first.error).partition(": ")
    second_type, _, second_message = _normalize_line(second.error).partition(": ")
    if first_type != second_type:
        return False
    shorter, longer = sorted((first_message, second_message), key=len)
    if shorter and longer.startswith(shorter):
        return True
    # The names in quotes are what the error is about, so they must be equal.
    if _QUOTED_NAME.findall(shorter) != _QUOTED_NAME.findall(longer):
        return False
    similarity = difflib.SequenceMatcher(None, shorter.split(), longer.split()).ratio()
    return similarity >= _MIN_SIMILARITY


def is_same_output(recorded: str, replayed: str) -> bool:
    """Return whether two outputs match line by line, apart from times, addresses and the like."""
    recorded_lines = _normalize_output(recorded)
    replayed_lines = _normalize_output(replayed)
    if len(recorded_lines) != len(replayed_lines):
        return False
    return all(map(_matches_redacted_line, recorded_lines, replayed_lines))


def _matches_redacted_line(recorded: str, replayed: str) -> bool:
    """Return whether two lines match. A placeholder like ``****`` in ``recorded`` is a wildcard."""
    pieces = _PLACEHOLDER.split(recorded)
    if len(pieces) == 1:
        return recorded == replayed
    # Not a regular expression, which a line with many placeholders could make very slow.
    first, *middle, last = pieces
    if not replayed.startswith(first):
        return False
    position = len(first)
    for piece in middle:
        start = replayed.find(piece, position)
        if start < 0:
            return False
        position = start + len(piece)
    return replayed[position:].endswith(last)


def _normalize_output(output: str) -> list[str]:
    lines = map(_normalize_line, split_terminal_lines(output))
    return [line for line in lines if line]


def _normalize_line(line: str) -> str:
    """Replace the details in a line that differ between runs, such as times, with placeholders."""
    line = _PATH.sub(_normalize_path, line[:MAX_LINE_LENGTH])
    for pattern, replacement in _VARYING_DETAILS:
        line = pattern.sub(replacement, line)
    return " ".join(line.split()).rstrip(".")


def _normalize_path(match: re.Match[str]) -> str:
    """Replace a path's folder with ``<path>``, so ``/data/a.csv`` becomes ``<path>a.csv``.

    The file name is kept because it says what the error is about, unless it looks generated:
    ``/tmp/tmpx81k`` becomes ``<path>``.
    """
    folder, _, name = match[0].replace("\\", "/").rstrip("/.").rpartition("/")
    is_generated = folder.endswith("tmp") or name.startswith("tmp") or re.search(r"\d", name)
    # The digits in a library's name are its version.
    if is_generated and not name.startswith("lib"):
        return "<path>"
    return f"<path>{name}"
