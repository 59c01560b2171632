"""Finding the error in a command's output, and telling whether two errors are the same."""

import difflib
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from envbuild.bundles.record import CommandResult
from envbuild.bundles.redaction import HIDDEN, SOME_USER

CUT = "[The start is left out.]"

_LONGEST = 1000
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# What torchrun, pytest and exception groups put before each line of a traceback.
_MARGIN = re.compile(r"^(?:\[\w+\]: ?|E {3,}|\s*\| )")
_EXCEPTION = re.compile(r"(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception|Interrupt)(?:: |:?$)")
# These only say that another process failed, whose own error came before.
_MESSENGER = re.compile(r"[\w.]*(ChildFailedError|CalledProcessError|Process(Raised|Exited)Exc)")
_COMPLAINT = re.compile(r"(?i)\b(error|fatal|failed|failure|panic|cannot)\b")
# What libraries log, and go on.
_NOISE = re.compile(r"(?i:\bwarning\b)|\wWarning:|^(\S+ \S+: )?[IWE](\d{4})? \S+[ \]]")
_LAST_WORDS = re.compile(
    r"what\(\)|Assertion|Check failed|(?i:\bfatal\b)|^(\S+ \S+: )?F(\d{4})? |free\(\)|double free"
)
_FAILED_TEST = re.compile(r"(?:FAILED|ERROR) (\S+\.py\S*)|(?:FAIL|ERROR): (\w+) \([\w.]+\)")
_SIGNALLED = range(129, 193)
_WITHHELD = re.compile(rf"{SOME_USER}|(?<!\*){re.escape(HIDDEN)}(?!\*)")
_PATH = re.compile(
    r"(?:(?<![\w.])\.{0,2}|~|\b[A-Z]:)[/\\][^\s'\"(),:;]+"
    r"|(?<![\w./+-])[\w.-]++(?:/[\w.+-]+)+\.\w+\b"
)
# The shell's own words on a signal, which the exit code tells as well.
_SIGNAL = re.compile(
    r"(?:\S*sh: .*)?(Segmentation fault|Aborted|Killed|Illegal instruction|Bus error|Terminated"
    r"|Floating point exception)(?: \(core dumped\).*| {2,}.*)?"
)
_INCIDENTAL = [
    (re.compile(pattern), stand_in)
    for pattern, stand_in in (
        (r"[.,]? Did you (mean|forget).*", ""),
        (r"(<path>[\w.+-]*:|line )\d+", r"\1"),
        (r"\[[\d:]+<[\d:?]+, +[\d.?]+ ?\w*/\w+", "[<time>"),
        (r"\b0x[0-9a-fA-F]{5,}\b|(?<![.\w])(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{12,}\b", "<address>"),
        (r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-(?:<address>|[0-9a-f]{12})", "<id>"),
        (r"\b(?:\d{1,3}\.){3}\d{1,3}:\d+|(?<=localhost):\d+", "<address>"),
        (r"\btmp[\w-]{6,}", "<path>"),
        (r"\b(Mon|Tue|Wed|Thu|Fri|Sat|Sun),? (\w{3} +\d+|\d+ \w{3} \d{4})", ""),
        (r"\b\d{4}[-/]\d\d[-/]\d\dT?|\b[IWEF]\d{4}(?:\d{4})? ", ""),
        (r"\b\d?\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d| +\d+\b)?", "<time>"),
        (r"(?<![.\w])1[6-9]\d{8}(?:\d{3})*(?:\.\d+)?\b", "<time>"),
        (r"\b\d+(?:\.\d+)?(?:e-\d+)? ?(?:[mnuµ]?s|secs?|(?:milli)?seconds?|minutes?)\b", "<time>"),
        (r"\b\d+(?:\.\d+)? ?(?:[KMGT]i?B|bytes)\b", "<size>"),
        (r"(?i)\b(pid|process|thread|rank|gpu|cuda|port)(\W{0,3}|\(s\) )\d+\b(?!\.\d)", r"\1"),
    )
]


def result_of(exit_code: int | None, output: str) -> CommandResult:
    """With no exit code the time ran out, which gets the code that ``timeout`` gives it."""
    if exit_code is None:
        return CommandResult(124, None, timed_out=True)
    return CommandResult(exit_code, error_in(output, exit_code) if exit_code else None)


def error_in(output: str, exit_code: int = 1) -> str | None:
    """What names the failure: a crash's last words, the tests that failed, the last exception."""
    raw = [line for line in _lines(output) if line and line != CUT and not _SIGNAL.fullmatch(line)]
    lines = [line for line in (_MARGIN.sub("", line) for line in raw) if line.strip()]
    if exit_code in _SIGNALLED:
        # Any other line is only how far the command got.
        return next((line.strip() for line in lines[::-1] if _LAST_WORDS.search(line)), None)
    raised = list(_exceptions(lines))
    raised = [line for line in raised if not _MESSENGER.match(line)] or raised
    if tests := sorted({found[1] or found[2] for found in map(_FAILED_TEST.match, raw) if found}):
        firsts = (b for a, b in pairwise(raw) if b.startswith("E  ") and not a.startswith("E "))
        said = dict.fromkeys([line[1:].strip() for line in firsts] or raised)
        return f"{'; '.join(said)[:_LONGEST]} [{', '.join(tests)[:_LONGEST]}]".strip()
    # An exception that nothing catches ends Python with code 1. Any other was only logged.
    if raised and exit_code == 1:
        return raised[-1]
    lines = [line.strip() for line in lines if not _NOISE.search(line)] or lines
    complaint = (raised or [line for line in lines if _COMPLAINT.search(line)])[-1:]
    return " ... ".join(dict.fromkeys([*complaint, *lines[-1:]])) or None


def is_same(recorded: CommandResult, now: CommandResult) -> bool:
    """The same exit code and error, whatever the addresses, times, sizes and folders."""
    if (recorded.exit_code, recorded.timed_out) != (now.exit_code, now.timed_out):
        return False
    return reads_the_same(recorded.error or "", now.error or "")


def is_alike(one: CommandResult, other: CommandResult) -> bool:
    """As :func:`is_same`, but allowing for releases that word one error differently."""
    if is_same(one, other):
        return True
    if one.exit_code != other.exit_code or not (one.error and other.error):
        return False
    first, second = (essence(r.error or "").partition(": ") for r in (one, other))
    if first[0] != second[0]:
        return False
    short, long = sorted((first[2], second[2]), key=len)
    if short and long.startswith(short):
        return True
    # What is in quotes is what the error is about.
    subjects = [re.findall(r"['\"`]([\w.]+)['\"`]", text) for text in (short, long)]
    close = difflib.SequenceMatcher(None, short.split(), long.split()).ratio() >= 0.6
    return close and subjects[0] == subjects[1]


def reads_the_same(recorded: str, now: str) -> bool:
    theirs, ours = ([*filter(None, map(essence, _lines(text)))] for text in (recorded, now))
    return len(theirs) == len(ours) and all(map(_matches, theirs, ours))


def _matches(recorded: str, now: str) -> bool:
    """What the sender hid may stand for anything."""
    first, *others = _WITHHELD.split(recorded)
    if not others or not now.startswith(first):
        return now == first
    position = len(first)
    for piece in others[:-1]:
        if (found := now.find(piece, position)) < 0:
            return False
        position = found + len(piece)
    return now[position:].endswith(others[-1])


def essence(line: str) -> str:
    """Less what changes from one run or machine to the next."""
    line = _PATH.sub(_file_name, line[:_LONGEST])
    for pattern, stand_in in _INCIDENTAL:
        line = pattern.sub(stand_in, line)
    return " ".join(line.split()).rstrip(".")


def _file_name(path: re.Match[str]) -> str:
    """It says what an error is about, unless it was made up for one run."""
    folder, _, name = path[0].replace("\\", "/").rstrip("/.").rpartition("/")
    made_up = folder.endswith("tmp") or name.startswith("tmp") or re.search(r"\d", name)
    return "<path>" if made_up and not name.startswith("lib") else f"<path>{name}"


def _lines(output: str) -> list[str]:
    """As a terminal would leave them: a progress bar writes over its own line."""
    lines = _ESCAPE.sub("", output).split("\n")
    return [line.rstrip().rpartition("\r")[2][:_LONGEST] for line in lines]


def _exceptions(lines: Sequence[str]) -> Iterator[str]:
    in_traceback = is_ignored = False
    source = ""
    for previous, line, following in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        if line.endswith("Traceback (most recent call last):"):
            # Python reports these while it shuts down, after the error that ended it.
            in_traceback, source = True, ""
            is_ignored = previous.startswith(("Exception ignored", "Error in atexit"))
        elif line[0].isspace():
            source = line.strip() if previous.lstrip().startswith("File ") else source
        elif _EXCEPTION.match(line) or (in_traceback and re.match(r"[\w.<>]+(:|$)", line)):
            if line.endswith(":") and not is_ignored:
                yield f"{line} {following.strip()}".rstrip()
            elif not is_ignored:
                # With no message, only the line that raised it tells one from another.
                yield f"{line}: at {source}" if source and ":" not in line else line
            in_traceback = is_ignored = False
            source = ""
