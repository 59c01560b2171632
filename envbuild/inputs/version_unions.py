"""One specifier for several version ranges. Poetry and conda have an "or", and pip has none."""

import re
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

NARROWED = "pip cannot express these alternatives, so only the highest versions are used"
_MAX_EXCLUDED_SERIES = 30


class JoinedRanges(NamedTuple):
    specifier: str
    is_exact: bool
    """False where no specifier allows just these versions, and the lower ranges were left out."""


class _Range(NamedTuple):
    """From ``lower`` up to, but not including, ``upper``. None stands for no upper bound."""

    lower: Version
    upper: Version | None


def join_alternatives(alternatives: list[list[str]]) -> JoinedRanges:
    """Return a specifier for the alternatives, each of which is a list of specifier clauses."""
    if len(alternatives) == 1:
        return JoinedRanges(",".join(alternatives[0]), is_exact=True)
    alternatives = sorted(alternatives, key=lambda clauses: _range_of(clauses).lower, reverse=True)
    merged = alternatives[0]
    for clauses in alternatives[1:]:
        joined = _join(clauses, merged)
        if joined is None:
            return JoinedRanges(",".join(merged), is_exact=False)
        merged = joined
    return JoinedRanges(",".join(merged), is_exact=True)


def _range_of(clauses: list[str]) -> _Range:
    lower_bounds, upper_bounds = [Version("0")], []
    for specifier in SpecifierSet(",".join(clauses)):
        release = Version(specifier.version.removesuffix(".*"))
        if specifier.operator in (">=", ">", "==", "~="):
            lower_bounds.append(release)
        if specifier.operator == "<":
            upper_bounds.append(release)
        elif specifier.operator == "~=":
            upper_bounds.append(_next_series(release.release[:-1]))
        elif specifier.operator == "==" and specifier.version.endswith(".*"):
            upper_bounds.append(_next_series(release.release))
    return _Range(max(lower_bounds), min(upper_bounds, default=None))


def _next_series(parts: tuple[int, ...]) -> Version:
    return Version(".".join(map(str, [*parts[:-1], parts[-1] + 1])))


def _join(lower: list[str], higher: list[str]) -> list[str] | None:
    """Return the clauses for both alternatives together, or None if there are none."""
    clauses = [*lower, *higher]
    if not all(re.fullmatch(r"(>=|<|~=|!=).*|==.*\*", clause) for clause in clauses):
        return None
    first, second = _range_of(lower), _range_of(higher)
    joined = [f">={first.lower}"] if first.lower > Version("0") else []
    if first.upper and second.upper:
        joined.append(f"<{max(first.upper, second.upper)}")
    if first.upper and first.upper < second.lower:
        gap = _exclude_series(first.upper, second.lower)
        if not gap:
            return None
        joined += gap
    return joined + [clause for clause in clauses if clause.startswith("!=")]


def _exclude_series(start: Version, end: Version) -> list[str]:
    """Return clauses such as ``!=2.*`` for a gap that is made of whole series, or else none."""
    first, last = ([*bound.release, 0, 0][:3] for bound in (start, end))
    if [Version(".".join(map(str, parts))) for parts in (first, last)] != [start, end]:
        return []
    differing = next(place for place in range(3) if first[place] != last[place])
    if any(first[differing + 1 :]):
        return []
    clauses = []
    for place in range(differing, 3):
        prefix = "".join(f"{part}." for part in last[:place])
        series = range(first[place], last[place])
        if len(series) > _MAX_EXCLUDED_SERIES:
            return []
        clauses += [f"!={prefix}{number}.*" for number in series]
    return clauses
