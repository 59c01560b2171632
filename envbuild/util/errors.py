"""Define the errors that users see. Each has an exit code, and only the CLI prints them."""

import difflib
import errno
from collections.abc import Iterable

_MAX_QUOTED_LENGTH = 120


class EnvbuildError(Exception):
    """The base class of envbuild's errors. ``hint`` tells the user how to fix the problem."""

    exit_code = 1

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class BadInputError(EnvbuildError):
    """The request, or a file that it names, is invalid."""

    exit_code = 2


class AmbiguousProjectError(BadInputError):
    """A folder's files can be read in several ways. Each choice is a list of arguments."""

    def __init__(self, message: str, choices: list[list[str]]) -> None:
        super().__init__(message, "Name the files to read with -r.")
        self.choices = choices


class UnavailableError(EnvbuildError):
    """Something that the work needs is unavailable, such as the engine, the network or disk."""

    exit_code = 3


def is_disk_full(error: OSError) -> bool:
    """Return whether an error means that the disk, or the user's quota, is full."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a "Did you mean ...?" hint for a misspelt word.

    If no word in ``known`` is similar, the hint lists all of them.
    """
    choices = sorted(known)
    near = difflib.get_close_matches(word.lower(), choices, n=3)
    if near:
        return f"Did you mean {' or '.join(near)}?"
    return f"Known: {', '.join(choices)}."


def quoted(text: str) -> str:
    """Return a user's value in quotes for a message, shortened and with control codes escaped."""
    if len(text) > _MAX_QUOTED_LENGTH:
        text = text[: _MAX_QUOTED_LENGTH - 3] + "..."
    return repr(text)
