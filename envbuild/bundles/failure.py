"""Find the line in a command's output that names its failure."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from envbuild.bundles.record import CommandResult

TRUNCATION_NOTICE = "[The start is left out.]"
MAX_LINE_LENGTH = 1000

# The exit code that the timeout program uses.
_TIMEOUT_EXIT_CODE = 124
# A shell reports a signal as 128 plus its number.
_SIGNAL_EXIT_CODES = range(129, 193)

_TERMINAL_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# What torchrun, pytest and exception groups put before each line of a traceback.
_LINE_PREFIX = re.compile(r"^(?:\[\w+\]: ?|E {3,}|\s*\| )")
_EXCEPTION = re.compile(r"(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception|Interrupt)(?:: |:?$)")
# These only say that another process failed, whose own error was printed earlier.
_CHILD_PROCESS_ERROR = re.compile(
    r"[\w.]*(ChildFailedError|CalledProcessError|Process(Raised|Exited)Exc)"
)
_ERROR_WORD = re.compile(r"(?i)\b(error|fatal|failed|failure|panic|cannot)\b")
# Warnings and log lines, after which a library continues.
_LOG_NOISE = re.compile(r"(?i:\bwarning\b)|\wWarning:|^(\S+ \S+: )?[IWE](\d{4})? \S+[ \]]")
_CRASH_MESSAGE = re.compile(
    r"what\(\)|Assertion|Check failed|(?i:\bfatal\b)|^(\S+ \S+: )?F(\d{4})? |free\(\)|double free"
)
# The first group is a test's name from pytest, and the second from unittest.
_FAILED_TEST = re.compile(r"(?:FAILED|ERROR) (\S+\.py\S*)|(?:FAIL|ERROR): (\w+) \([\w.]+\)")
# A shell's message about a signal adds nothing to the exit code.
_SHELL_SIGNAL_MESSAGE = re.compile(
    r"(?:\S*sh: .*)?(Segmentation fault|Aborted|Killed|Illegal instruction|Bus error|Terminated"
    r"|Floating point exception)(?: \(core dumped\).*| {2,}.*)?"
)


def summarize_result(exit_code: int | None, output: str) -> CommandResult:
    """Build a ``CommandResult``, using the output to find the error of a failed command.

    An ``exit_code`` of None means that the command timed out.
    """
    if exit_code is None:
        return CommandResult(_TIMEOUT_EXIT_CODE, None, timed_out=True)
    if exit_code == 0:
        return CommandResult(0, None)
    return CommandResult(exit_code, find_error(output, exit_code))


def find_error(output: str, exit_code: int = 1) -> str | None:
    """Return the text in a failed command's output that best describes the failure, or None.

    If a signal ended the command, return the last crash message, such as a failed assertion.
    Otherwise return the list of failed tests, or else the uncaught Python exception. If the output
    has neither, return the last line that looks like an error, joined to the output's last line.
    """
    raw_lines = [
        line
        for line in split_terminal_lines(output)
        if line and line != TRUNCATION_NOTICE and not _SHELL_SIGNAL_MESSAGE.fullmatch(line)
    ]
    lines = [_LINE_PREFIX.sub("", line) for line in raw_lines]
    lines = [line for line in lines if line.strip()]
    if exit_code in _SIGNAL_EXIT_CODES:
        # Use only crash messages. Other lines show how far the command got, and not why it died.
        messages = [line.strip() for line in lines if _CRASH_MESSAGE.search(line)]
        return messages[-1] if messages else None

    exceptions = list(_iter_exceptions(lines))
    exceptions = [line for line in exceptions if not _CHILD_PROCESS_ERROR.match(line)] or exceptions
    failed_tests = _describe_failed_tests(raw_lines, exceptions)
    if failed_tests:
        return failed_tests
    # An uncaught exception ends Python with exit code 1. With any other code, the exception was
    # probably caught and only logged.
    if exceptions and exit_code == 1:
        return exceptions[-1]

    lines = [line.strip() for line in lines if not _LOG_NOISE.search(line)] or lines
    error_lines = exceptions or [line for line in lines if _ERROR_WORD.search(line)]
    last_error_and_last_line = dict.fromkeys(error_lines[-1:] + lines[-1:])
    return " ... ".join(last_error_and_last_line) or None


def split_terminal_lines(output: str) -> list[str]:
    """Split output into lines as a terminal would show them.

    Colour codes are removed, and a line that was redrawn, such as a progress bar, keeps only its
    final text.
    """
    lines = _TERMINAL_ESCAPE.sub("", output).split("\n")
    return [line.rstrip().rpartition("\r")[2][:MAX_LINE_LENGTH] for line in lines]


def _describe_failed_tests(raw_lines: Sequence[str], exceptions: Sequence[str]) -> str | None:
    """Return the messages and names of the tests that pytest or unittest reports as failed.

    Return None if there are none. ``raw_lines`` is the output with pytest's ``E`` prefixes still in
    place. If no line has that prefix, ``exceptions`` are used as the messages.
    """
    matches = filter(None, map(_FAILED_TEST.match, raw_lines))
    tests = sorted({match[1] or match[2] for match in matches})
    if not tests:
        return None
    # pytest starts each line of a failure's message with "E". The first of them says the most.
    messages = []
    for previous, line in pairwise(raw_lines):
        if line.startswith("E  ") and not previous.startswith("E "):
            messages.append(line[1:].strip())
    message = "; ".join(dict.fromkeys(messages or exceptions))
    return f"{message[:MAX_LINE_LENGTH]} [{', '.join(tests)[:MAX_LINE_LENGTH]}]".strip()


def _iter_exceptions(lines: Sequence[str]) -> Iterator[str]:
    """Yield one line for each Python exception in the output."""
    in_traceback = False
    is_ignored = False
    source_line = ""
    for previous, line, following in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        if line.endswith("Traceback (most recent call last):"):
            in_traceback = True
            source_line = ""
            # Python prints these while it shuts down, after the error that ended it.
            is_ignored = previous.startswith(("Exception ignored", "Error in atexit"))
        elif line[0].isspace():
            if previous.lstrip().startswith("File "):
                source_line = line.strip()
        elif _EXCEPTION.match(line) or (in_traceback and re.match(r"[\w.<>]+(:|$)", line)):
            if not is_ignored:
                yield _describe_exception(line, following, source_line)
            in_traceback = False
            is_ignored = False
            source_line = ""


def _describe_exception(line: str, following: str, source_line: str) -> str:
    if line.endswith(":"):
        # The message starts on a later line.
        return f"{line} {following.strip()}".rstrip()
    if source_line and ":" not in line:
        # Without a message, only the line that raised it tells one exception from another.
        return f"{line}: at {source_line}"
    return line
