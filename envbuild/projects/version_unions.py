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
    if [] in alternatives:
        return JoinedRanges("", is_exact=True)
    if not all(_is_half_open(clauses) for clauses in alternatives):
        highest = max(alternatives, key=lambda clauses: _range_of(clauses).lower)
        return JoinedRanges(",".join(highest), is_exact=False)
    *below, top = _merge_overlapping(list(map(_range_of, alternatives)))
    lower, exclusions = top.lower, []
    while below and (gap := _exclude_series(below[-1].upper or lower, lower)):
        exclusions += gap
        lower = below.pop().lower
    bounds = [f">={lower}"] if lower > Version("0") else []
    if top.upper:
        bounds.append(f"<{top.upper}")
    return JoinedRanges(",".join([*bounds, *exclusions]), is_exact=not below)


def _is_half_open(clauses: list[str]) -> bool:
    return all(re.fullmatch(r"(>=|<(?!=)|~=).*|==.*\*", clause) for clause in clauses)


def _merge_overlapping(ranges: list[_Range]) -> list[_Range]:
    """Return ranges in ascending order that hold the same versions and do not touch."""
    filled = [each for each in ranges if each.upper is None or each.lower < each.upper]
    merged: list[_Range] = []
    for each in sorted(filled or ranges[:1], key=lambda each: each.lower):
        last = merged[-1] if merged else None
        if last is None or (last.upper and last.upper < each.lower):
            merged.append(each)
        else:
            upper = max(last.upper, each.upper) if last.upper and each.upper else None
            merged[-1] = _Range(last.lower, upper)
    return merged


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
