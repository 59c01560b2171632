"""Poetry's version constraints (``^1.2``, ``>=1 <2``, ``^7 || ^8``) as pip's specifiers."""

import re
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from envbuild.compat.matrix import matrix
from envbuild.compat.versions import late_release
from envbuild.errors import BadInputError, quoted
from envbuild.inputs.python_range import parse_python_range

_CLAUSE = re.compile(r"(\^|~=?|[<>!=]=|<>|[<>=])?\s*v?([0-9][\w.+!*-]{0,60}|\*)")
_MAX_EXCLUDED_SERIES = 30


class Union(NamedTuple):
    specifier: str
    is_exact: bool
    """False where no specifier allows just these versions, and the lower ranges were left out."""


class _Range(NamedTuple):
    """From ``lower`` up to, but not including, ``upper``. None stands for no upper bound."""

    lower: Version
    upper: Version | None


def parse_alternatives(name: str, constraint: object) -> list[list[str]]:
    """Return the specifier clauses of each alternative. ``||`` separates the alternatives."""
    unreadable = BadInputError(f"The version of {name}, {quoted(str(constraint))}, cannot be read.")
    if type(constraint) not in (str, int):
        raise unreadable
    alternatives = []
    for text in re.split(r"\|\|?", str(constraint)):
        if _CLAUSE.sub("", text).strip(", "):
            raise unreadable
        clauses = []
        for operator, release in _CLAUSE.findall(text):
            clauses += _clauses(operator, release)
        try:
            SpecifierSet(",".join(clauses))
        except InvalidSpecifier:
            raise unreadable from None
        alternatives.append(clauses)
    return alternatives


def package_specifier(name: str, constraint: object) -> Union:
    """Return one specifier for all the alternatives of a constraint."""
    alternatives = parse_alternatives(name, constraint)
    if len(alternatives) == 1:
        return Union(",".join(alternatives[0]), is_exact=True)
    alternatives.sort(key=lambda clauses: _range_of(clauses).lower, reverse=True)
    merged = alternatives[0]
    for clauses in alternatives[1:]:
        joined = _join(clauses, merged)
        if joined is None:
            return Union(",".join(merged), is_exact=False)
        merged = joined
    return Union(",".join(merged), is_exact=True)


def python_specifier(constraint: object) -> str:
    """Return the specifier for Poetry's ``python``. Alternatives exclude the series between."""
    alternatives = parse_alternatives("python", constraint)
    ranges = [parse_python_range(",".join(clauses)) for clauses in alternatives]
    if len(ranges) == 1:
        return ranges[0]
    excluded = [
        f"!={python}.*"
        for python in matrix().pythons
        if not any(late_release(python) in SpecifierSet(allowed) for allowed in ranges)
    ]
    return ",".join(excluded)


def python_marker(name: str, constraint: object) -> str | None:
    """Return the marker for the ``python`` key of one dependency."""
    conditions = []
    for clauses in parse_alternatives(name, constraint):
        if not clauses:
            return None
        conditions.append(" and ".join(map(_python_condition, clauses)))
    return " or ".join(conditions)


def _python_condition(clause: str) -> str:
    operator, release = re.findall(r"([^0-9]+)(.*)", clause)[0]
    # For Poetry, >3.8 includes 3.8.1, and <=3.8 does not.
    is_full = release.count(".") > 1 or operator in (">", "<=")
    variable = "python_full_version" if is_full else "python_version"
    return f"{variable} {operator} '{release}'"


def _clauses(operator: str, release: str) -> list[str]:
    if release == "*":
        return []
    release = re.sub(r"(\.[xX*])+$", ".*", release)
    if operator in ("", "=", "=="):
        return [f"=={release}"]
    if operator in ("!=", "<>"):
        return [f"!={release}"]
    release = release.removesuffix(".*")
    if operator in ("^", "~") or (operator == "~=" and "." not in release):
        return [f">={release}", f"<{_upper_bound(release, operator)}"]
    return [operator + release]


def _upper_bound(release: str, operator: str) -> str:
    """``^`` keeps the first part that is not 0, and ``~`` the first two."""
    epoch, mark, release = release.rpartition("!")
    parts = [int(part) for part in re.split(r"[^0-9.]", release)[0].split(".") if part] or [0]
    first_nonzero = next((place for place, part in enumerate(parts) if part), len(parts) - 1)
    *same, raised = parts[: first_nonzero + 1 if operator == "^" else 2]
    return epoch + mark + ".".join(map(str, [*same, raised + 1]))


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
