"""Translate Poetry's version constraints (``^1.2``, ``>=1 <2``, ``^7 || ^8``) into specifiers."""

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import assumed_python_release
from envbuild.projects.python_range import parse_python_range
from envbuild.util.errors import BadInputError, quoted

# An optional operator, and a version.
_CLAUSE = re.compile(r"(\^|~=?|[<>!=]=|<>|[<>=])?\s*v?([0-9][\w.+!*-]{0,60}|\*)")


def parse_poetry_constraint(package: str, constraint: object) -> list[list[str]]:
    """Translate a Poetry constraint into a list of specifier clauses for each alternative.

    For example, ``^7||^9`` gives ``[[">=7", "<8"], [">=9", "<10"]]``.
    """
    invalid = BadInputError(f"The version of {package}, {quoted(str(constraint))}, cannot be read.")
    if type(constraint) not in (str, int):
        raise invalid
    alternatives = []
    for alternative in re.split(r"\|\|?", str(constraint)):
        unmatched_text = _CLAUSE.sub("", alternative).strip(", ")
        if unmatched_text:
            raise invalid
        clauses = []
        for operator, version in _CLAUSE.findall(alternative):
            clauses += _translate_clause(operator, version)
        try:
            SpecifierSet(",".join(clauses))
        except InvalidSpecifier:
            raise invalid from None
        alternatives.append(clauses)
    return alternatives


def to_python_specifier(constraint: object, matrix: Matrix) -> str:
    """Translate Poetry's ``python`` constraint into a version specifier.

    A specifier cannot express "or". So a constraint with several alternatives becomes a clause such
    as ``!=3.9.*`` for each Python series that no alternative allows.
    """
    alternatives = parse_poetry_constraint("python", constraint)
    ranges = [parse_python_range(",".join(clauses)) for clauses in alternatives]
    if len(ranges) == 1:
        return ranges[0]
    exclusions = []
    for python in matrix.pythons:
        if not any(assumed_python_release(python) in SpecifierSet(allowed) for allowed in ranges):
            exclusions.append(f"!={python}.*")
    return ",".join(exclusions)


def to_python_marker(package: str, constraint: object) -> str:
    """Return the marker for one dependency's ``python`` key. It is empty if any Python will do."""
    alternatives = []
    for clauses in parse_poetry_constraint(package, constraint):
        if not clauses:
            return ""
        alternatives.append(" and ".join(map(_to_python_condition, clauses)))
    return " or ".join(alternatives)


def _to_python_condition(clause: str) -> str:
    operator, version = re.findall(r"([^0-9]+)(.*)", clause)[0]
    # For Poetry, >3.8 includes 3.8.1, and <=3.8 does not.
    needs_full_version = version.count(".") > 1 or operator in (">", "<=")
    variable = "python_full_version" if needs_full_version else "python_version"
    return f"{variable} {operator} '{version}'"


def _translate_clause(operator: str, version: str) -> list[str]:
    if version == "*":
        return []
    # Poetry also accepts 1.2.x and 1.*.*.
    version = re.sub(r"(\.[xX*])+$", ".*", version)
    if operator in ("", "=", "=="):
        return [f"=={version}"]
    if operator in ("!=", "<>"):
        return [f"!={version}"]
    version = version.removesuffix(".*")
    # pip refuses ~= with a version of one part.
    if operator in ("^", "~") or (operator == "~=" and "." not in version):
        return [f">={version}", f"<{_upper_bound(version, operator)}"]
    return [operator + version]


def _upper_bound(version: str, operator: str) -> str:
    """Return the first version that a ``^`` or ``~`` constraint excludes.

    ``^`` increments the first part that is not 0. ``~`` increments the second part, if any.
    """
    epoch, separator, version = version.rpartition("!")
    release = re.split(r"[^0-9.]", version)[0]
    parts = [int(part) for part in release.split(".") if part] or [0]
    if operator == "^":
        for position, part in enumerate(parts):
            if part != 0:
                parts = parts[: position + 1]
                break
    else:
        parts = parts[:2]
    parts[-1] += 1
    return epoch + separator + ".".join(map(str, parts))
