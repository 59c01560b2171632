"""Compare Debian versions and read relations such as ``Depends``, as Debian Policy defines them."""

import operator
import re
from itertools import zip_longest
from typing import NamedTuple

_RELATION = re.compile(r"\s*([^\s(:]+)(?::(\w+))?\s*(?:\(\s*([<>=]+)\s*([^\s)]+)\s*\))?")
_OPERATORS = {
    "<<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    ">=": operator.ge,
    ">>": operator.gt,
}


class Relation(NamedTuple):
    """A package name with an optional condition on its version, as in ``libc6 (>= 2.34)``."""

    name: str
    operator: str | None = None
    version: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.operator} {self.version})" if self.operator else self.name

    def allows(self, version: str) -> bool:
        """Return whether a version meets the condition. A virtual package's may be empty."""
        if not self.operator:
            return True
        if not version:
            return False
        return bool(_OPERATORS[self.operator](compare_versions(version, self.version), 0))


def parse_relations(field: str, architecture: str) -> list[list[Relation]]:
    """Return the alternatives of each item of a field: ``a | b, c`` gives ``[[a, b], [c]]``."""
    items = []
    for item in filter(str.strip, field.split(",")):
        alternatives = []
        for match in filter(None, map(_RELATION.match, item.split("|"))):
            name, qualifier, comparison, version = match.groups()
            # A package of another architecture keeps its qualifier, and so matches nothing.
            if qualifier not in (None, "any", "native", architecture):
                name = f"{name}:{qualifier}"
            alternatives.append(Relation(name, comparison, version or ""))
        items.append(alternatives)
    return items


def compare_versions(left: str, right: str) -> int:
    """Return a number below, at or above zero, as ``left`` is older, the same or newer."""
    for left_part, right_part in zip(_split_version(left), _split_version(right), strict=True):
        pairs = zip_longest(_split_runs(left_part), _split_runs(right_part), fillvalue=([0], 0))
        for left_run, right_run in pairs:
            if left_run != right_run:
                return -1 if left_run < right_run else 1
    return 0


def _split_version(version: str) -> tuple[str, str, str]:
    """Return the epoch, the upstream version and the Debian revision."""
    epoch, _, rest = version.partition(":") if ":" in version else ("", "", version)
    upstream, _, revision = rest.rpartition("-") if "-" in rest else (rest, "", "")
    return epoch, upstream, revision


def _split_runs(part: str) -> list[tuple[list[int], int]]:
    """Return each run of non-digits, as sort weights, with the number that follows it."""
    runs = []
    for text, digits in re.findall(r"([^0-9]*)([0-9]*)", part):
        # The end of the text weighs 0: more than a tilde, and less than any other character.
        runs.append(([*map(_weigh_character, text), 0], int(digits or 0)))
    return runs


def _weigh_character(character: str) -> int:
    if character == "~":
        return -1
    return ord(character) if character.isalpha() else ord(character) + 256
