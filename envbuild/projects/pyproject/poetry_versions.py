"""Poetry's version constraints (``^1.2``, ``>=1 <2``, ``^7 || ^8``) as pip's specifiers."""

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import late_release
from envbuild.projects.python_range import parse_python_range
from envbuild.util.errors import BadInputError, quoted

_CLAUSE = re.compile(r"(\^|~=?|[<>!=]=|<>|[<>=])?\s*v?([0-9][\w.+!*-]{0,60}|\*)")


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


def python_specifier(constraint: object) -> str:
    """Return the specifier for Poetry's ``python``. Alternatives exclude the series between."""
    alternatives = parse_alternatives("python", constraint)
    ranges = [parse_python_range(",".join(clauses)) for clauses in alternatives]
    if len(ranges) == 1:
        return ranges[0]
    excluded = [
        f"!={python}.*"
        for python in GLOBAL.pythons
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
