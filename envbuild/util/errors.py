"""The errors that users see. Each carries its exit code and is caught once, in the CLI."""

import difflib
import errno
from collections.abc import Iterable


class EnvbuildError(Exception):
    """The answer is no. ``hint`` says what to do about it."""

    exit_code = 1

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class BadInputError(EnvbuildError):
    """The request, or a file that it names, is wrong."""

    exit_code = 2


class UnavailableError(EnvbuildError):
    """This machine cannot do it: the engine, the network or the disk."""

    exit_code = 3


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A hint with the known words nearest to ``word``, or with all of them if none is near."""
    choices = sorted(known)
    near = difflib.get_close_matches(word.lower(), choices, n=3)
    return f"Did you mean {' or '.join(near)}?" if near else f"Known: {', '.join(choices)}."


def quoted(text: str) -> str:
    """A user's value, short and with control characters spelled out, for a message."""
    return repr(text if len(text) <= 120 else text[:117] + "...")
