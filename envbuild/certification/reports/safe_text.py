"""Escape and shorten text from logs and project files, so that a report can show it safely."""

import re
import unicodedata

_NOT_PLAIN_ASCII = re.compile(r"[^\t\n -~]")
# Controls, format characters (bidi overrides among them), surrogates, noncharacters, separators.
_INVISIBLE_CATEGORIES = {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"}


def escape_invisible(text: str) -> str:
    """Replace each character that is invisible or forbidden in XML with a backslash escape.

    The escape is written as in a Python string literal.
    """
    return _NOT_PLAIN_ASCII.sub(_escape_if_invisible, text.replace("\r\n", "\n"))


def escape_to_one_line(text: str) -> str:
    """Escape invisible characters, and also line breaks and tabs."""
    return escape_invisible(text).replace("\n", r"\n").replace("\t", r"\t")


def keep_start(text: str, limit: int) -> str:
    """Return the first ``limit`` characters of the text, and say how many were left out."""
    excess = len(text) - limit
    if excess <= 0:
        return text
    return f"{text[:limit]}… ({format_count(excess, 'character')} left out)"


def keep_end(text: str, limit: int) -> str:
    """Return the last ``limit`` characters of the text, and say how many were left out."""
    excess = len(text) - limit
    if excess <= 0:
        return text
    return f"({format_count(excess, 'character')} left out) …{text[excess:]}"


def format_count(number: int, noun: str) -> str:
    """Return a number and a noun in the singular or plural, such as ``1,200 cells``."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def _escape_if_invisible(match: re.Match[str]) -> str:
    character = match[0]
    if unicodedata.category(character) in _INVISIBLE_CATEGORIES:
        return ascii(character)[1:-1]
    return character
