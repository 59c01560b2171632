"""Text from logs and project files, made safe to show."""

import re
import unicodedata

_UNUSUAL = re.compile(r"[^\t\n -~]")
# Controls, format characters (bidi overrides among them), surrogates, noncharacters, separators.
_UNSEEN = {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"}


def escape_invisible(text: str) -> str:
    """With every character spelled out that could not be seen, or that XML forbids."""
    return _UNUSUAL.sub(_spelled, text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return escape_invisible(text).replace("\n", r"\n").replace("\t", r"\t")


def _spelled(match: re.Match[str]) -> str:
    character = match[0]
    return ascii(character)[1:-1] if unicodedata.category(character) in _UNSEEN else character


def start_of(text: str, limit: int) -> str:
    extra = len(text) - limit
    return f"{text[:limit]}… ({counted(extra, 'character')} left out)" if extra > 0 else text


def end_of(text: str, limit: int) -> str:
    extra = len(text) - limit
    return f"({counted(extra, 'character')} left out) …{text[extra:]}" if extra > 0 else text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


visible = escape_invisible  # ALIAS
