"""Find the versions that a log states, and tell them from versions that it only asks for."""

import re
from collections.abc import Iterator
from itertools import islice

MAX_MATCHES = 200
_AFTER_NUMBERS = (
    r"(?:(?:a|b|-?rc|[.-]?dev|\.post)[0-9]{1,14}){0,2}"
    r"(?:\+[a-z0-9]{1,20}(?:\.[a-z0-9]{1,20}){0,3})?)(?![0-9*]|\.[0-9x*])"
)
RELEASE = r"([0-9]{1,2}\.[0-9]{1,2}(?:\.[0-9]{1,3})?" + _AFTER_NUMBERS
"""A regular expression for a framework's version, which is its only group."""
PACKAGE_RELEASE = r"([0-9]{1,2}\.[0-9]{1,2}(?:\.[0-9]{1,3}){0,2}" + _AFTER_NUMBERS
"""The same for a GPU package, whose version may have four numbers, as TensorRT's does."""
# After these words, a version is a requirement or a file's origin, not what is installed.
_NOT_INSTALLED = re.compile(
    r"(?i)(?:requires?|required|requirement|needs?|expected|at least|minimum|supports?|"
    r"(?:up|down)grad(?:e|ing)(?: to)?|install|depends on|found for|since|before|prior to|"
    r"(?:deprecated|removed|added|dropped|introduced) in|(?:starting|beginning) (?:in|with|from)|"
    r"as of|(?:newer|older|later|earlier) than|(?:compiled|built) (?:with|against|for)|"
    r"(?:was|were) (?:trained|saved|exported|created|pickled) (?:with|by|using|in))"
    r":? ['\"]?(?:the |a |an |NVIDIA |GeForce ){0,3}\Z"
)
_OPEN_RANGE = re.compile(r"(?i)\+(?!\w)| (?:or|and) (?:newer|later|higher|above|up)\b| is required")


def is_requirement(text: str, start: int) -> bool:
    """Return whether words such as "requires" or "upgrade to" come just before offset ``start``.

    A version or GPU name after such words is something that is asked for, and not something that
    the machine has.
    """
    return bool(_NOT_INSTALLED.search(text[max(start - 40, 0) : start]))


def find_installed_values(pattern: str, text: str) -> Iterator[str]:
    """Yield the values that a pattern finds, except requirements such as "needs CUDA 11.8"."""
    for match in islice(re.finditer(pattern, text), MAX_MATCHES):
        if not is_requirement(text, match.start()) and not _OPEN_RANGE.match(text, match.end()):
            yield ".".join(filter(None, match.groups()))
