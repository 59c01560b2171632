"""Join alternative version ranges into one specifier, since pip's specifiers have no "or".

Poetry and conda allow alternatives. For example, Poetry's ``^1||^3`` becomes ``>=1,<4,!=2.*``.
"""

import re
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

NARROWED_NOTE = "pip cannot express these alternatives, so only the highest versions are used"
_MAX_EXCLUDED_SERIES = 30
# A clause that includes its lower bound and excludes its upper bound.
_HALF_OPEN_CLAUSE = re.compile(r"(>=|<(?!=)|~=).*|==.*\*")


class JoinedRanges(NamedTuple):
    """One specifier that stands for several alternatives."""

    specifier: str
    is_exact: bool
    """Whether the specifier allows all the versions that the alternatives allow.

    If one specifier cannot express them all, it keeps only the highest ranges, and this is False.
    """


class _VersionRange(NamedTuple):
    """The versions from ``lower`` up to, but not including, ``upper``. None means no limit."""

    lower: Version
    upper: Version | None


def join_alternatives(alternatives: list[list[str]]) -> JoinedRanges:
    """Return a specifier for the alternatives, each of which is a list of specifier clauses.

    The specifier never allows a version that none of the alternatives allows.

    For example, ``[[">=1", "<2"], [">=3", "<4"]]`` gives ``>=1,<4,!=2.*``.
    """
    if len(alternatives) == 1:
        return JoinedRanges(",".join(alternatives[0]), is_exact=True)
    if [] in alternatives:
        return JoinedRanges("", is_exact=True)
    if not all(_is_half_open(clauses) for clauses in alternatives):
        highest = max(alternatives, key=lambda clauses: _parse_range(clauses).lower)
        return JoinedRanges(",".join(highest), is_exact=False)

    ranges = _merge_overlapping([_parse_range(clauses) for clauses in alternatives])
    lower, upper = ranges.pop()
    exclusions = []
    # Extend the highest range downwards, for as long as != clauses can exclude each gap.
    while ranges:
        gap_start = ranges[-1].upper
        assert gap_start, "only the highest of the merged ranges can be unbounded"
        gap_clauses = _exclude_gap(gap_start, lower)
        if not gap_clauses:
            break
        exclusions += gap_clauses
        lower = ranges.pop().lower
    bounds = []
    if lower > Version("0"):
        bounds.append(f">={lower}")
    if upper:
        bounds.append(f"<{upper}")
    return JoinedRanges(",".join(bounds + exclusions), is_exact=not ranges)


def _is_half_open(clauses: list[str]) -> bool:
    return all(_HALF_OPEN_CLAUSE.fullmatch(clause) for clause in clauses)


def _merge_overlapping(ranges: list[_VersionRange]) -> list[_VersionRange]:
    """Merge the ranges that overlap or touch, and return the result in ascending order."""
    non_empty = [each for each in ranges if each.upper is None or each.lower < each.upper]
    if not non_empty:
        return ranges[:1]
    non_empty.sort(key=lambda each: each.lower)
    merged = non_empty[:1]
    for current in non_empty[1:]:
        previous = merged[-1]
        if previous.upper and previous.upper < current.lower:
            merged.append(current)
        elif previous.upper and current.upper:
            merged[-1] = _VersionRange(previous.lower, max(previous.upper, current.upper))
        else:
            merged[-1] = _VersionRange(previous.lower, None)
    return merged


def _parse_range(clauses: list[str]) -> _VersionRange:
    lower_bounds = [Version("0")]
    upper_bounds = []
    for specifier in SpecifierSet(",".join(clauses)):
        version = Version(specifier.version.removesuffix(".*"))
        if specifier.operator in (">=", ">", "==", "~="):
            lower_bounds.append(version)
        if specifier.operator == "<":
            upper_bounds.append(version)
        elif specifier.operator == "~=":
            upper_bounds.append(_next_series(version.release[:-1]))
        elif specifier.operator == "==" and specifier.version.endswith(".*"):
            upper_bounds.append(_next_series(version.release))
    return _VersionRange(max(lower_bounds), min(upper_bounds, default=None))


def _next_series(parts: tuple[int, ...]) -> Version:
    return _version_from_parts([*parts[:-1], parts[-1] + 1])


def _version_from_parts(parts: list[int]) -> Version:
    return Version(".".join(map(str, parts)))


def _exclude_gap(start: Version, end: Version) -> list[str]:
    """Return clauses such as ``!=2.*`` that exclude the versions from ``start`` up to ``end``.

    The list is empty unless the gap consists of a small number of whole series.
    """
    start_parts = [start.major, start.minor, start.micro]
    end_parts = [end.major, end.minor, end.micro]
    # A pre-release, or a version with a fourth part, is not the start of a series.
    if _version_from_parts(start_parts) != start or _version_from_parts(end_parts) != end:
        return []
    first_difference = next(i for i in range(3) if start_parts[i] != end_parts[i])
    # From 1.5 to 3.0, the rest of 1.* would need an endless list of clauses.
    if any(start_parts[first_difference + 1 :]):
        return []
    clauses = []
    for position in range(first_difference, 3):
        prefix = "".join(f"{part}." for part in end_parts[:position])
        numbers = range(start_parts[position], end_parts[position])
        if len(numbers) > _MAX_EXCLUDED_SERIES:
            return []
        clauses += [f"!={prefix}{number}.*" for number in numbers]
    return clauses
