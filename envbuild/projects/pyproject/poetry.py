"""Read the dependencies in the ``tool.poetry`` table of a ``pyproject.toml``."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.matrix.tables import Matrix
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.markers import try_parse_requirement, with_marker
from envbuild.projects.pyproject.poetry_versions import (
    parse_poetry_constraint,
    to_python_marker,
    to_python_specifier,
)
from envbuild.projects.pyproject.table_values import get_table, get_texts
from envbuild.projects.version_unions import NARROWED_NOTE, join_alternatives
from envbuild.util.errors import BadInputError, did_you_mean, quoted

MAIN_GROUP = ""
_DEPENDENCY_KEYS = {
    *("version", "python", "platform", "markers", "optional", "extras", "source", "url"),
    *("git", "branch", "tag", "rev", "subdirectory", "path", "file", "develop", "editable"),
    *("allow-prereleases", "allows-prereleases"),
}


class PoetryDependency(NamedTuple):
    """One dependency in ``tool.poetry``. A package may have several, with different markers."""

    name: str
    group: str
    fields: dict[str, Any]

    @property
    def marker(self) -> str | None:
        """The entry's ``markers``, ``platform`` and ``python`` keys, as one PEP 508 marker."""
        conditions = get_texts(self.fields, "markers")
        conditions += map(_to_platform_marker, get_texts(self.fields, "platform"))
        conditions.append(to_python_marker(self.name, self.fields.get("python", "*")))
        return " and ".join(f"({condition})" for condition in conditions if condition) or None

    def to_requirement(self, declared: DeclaredDependencies) -> Requirement:
        """Convert this dependency to a PEP 508 requirement with its version, extras and marker.

        Its path, URL or index is not included, because ``DependencySources`` adds that later. If
        the requirement cannot express one of Poetry's settings, add a note to ``declared``.
        """
        alternatives = parse_poetry_constraint(self.name, self.fields.get("version", "*"))
        joined = join_alternatives(alternatives)
        if not joined.is_exact:
            declared.note_change(NARROWED_NOTE, f"{self.name} {joined.specifier}")
        if self.fields.get("allow-prereleases"):
            heading = "Despite allow-prereleases, these get a final release if one fits"
            declared.note_change(heading, self.name)
        extras = ",".join(get_texts(self.fields, "extras"))
        requirement = try_parse_requirement(f"{self.name}[{extras}]{joined.specifier}")
        if requirement is None:
            raise BadInputError(f"The name or the extras of {quoted(self.name)} are invalid.")
        return with_marker(requirement, self.marker)


def read_poetry_dependencies(poetry: dict[str, Any]) -> Iterator[PoetryDependency]:
    """Yield the dependencies of every group, except for ``python``."""
    groups = [
        (MAIN_GROUP, get_table(poetry, "dependencies")),
        ("dev", get_table(poetry, "dev-dependencies")),
    ]
    for group in get_table(poetry, "group"):
        groups.append((canonicalize_name(group), get_table(poetry, "group", group, "dependencies")))
    for group, dependencies in groups:
        for name, value in dependencies.items():
            if canonicalize_name(name) == "python":
                continue
            constraints = value if isinstance(value, list) else [value]
            for constraint in constraints:
                yield _parse_dependency(name, group, constraint)


def _parse_dependency(name: str, group: str, constraint: object) -> PoetryDependency:
    fields = constraint if isinstance(constraint, dict) else {"version": constraint}
    # If a misspelt `path` or `git` were ignored, the package would come from the index.
    unknown_keys = sorted(fields.keys() - _DEPENDENCY_KEYS)
    if unknown_keys:
        message = f"The dependency {quoted(name)} has the unknown key {quoted(unknown_keys[0])}."
        raise BadInputError(message, did_you_mean(unknown_keys[0], _DEPENDENCY_KEYS))
    return PoetryDependency(canonicalize_name(name), group, fields)


def read_poetry_python(poetry: dict[str, Any], matrix: Matrix) -> str:
    """Return the specifier for Poetry's ``python`` dependency, or an empty string."""
    for name, constraint in get_table(poetry, "dependencies").items():
        if canonicalize_name(name) == "python":
            if isinstance(constraint, dict):
                constraint = constraint.get("version", "*")
            return to_python_specifier(constraint, matrix)
    return ""


def read_poetry_extras(
    poetry: dict[str, Any], declared: DeclaredDependencies
) -> dict[str, list[str]]:
    """Return the requirements of each extra in ``[tool.poetry.extras]``.

    A Poetry extra lists only package names. Their versions come from the main dependencies.
    """
    main = [each for each in read_poetry_dependencies(poetry) if each.group == MAIN_GROUP]
    table = get_table(poetry, "extras")
    extras: dict[str, list[str]] = {}
    for extra in table:
        lines = extras.setdefault(canonicalize_name(extra), [])
        for text in get_texts(table, extra):
            name = canonicalize_name(text.partition("[")[0].strip())
            selected = [dependency for dependency in main if dependency.name == name]
            lines += [str(dependency.to_requirement(declared)) for dependency in selected]
            if not selected:
                heading = "As in Poetry, extras leave these out, because they are not dependencies"
                declared.note_change(heading, name)
    return extras


def _to_platform_marker(constraint: str) -> str:
    """Return the marker for a ``platform`` such as ``!=win32`` or ``linux || darwin``."""
    alternatives = []
    for alternative in re.split(r"\|\|?", constraint):
        conditions = []
        for operator, platform in re.findall(r"(!=)?\s*(\w+)", alternative):
            conditions.append(f"sys_platform {operator or '=='} '{platform}'")
        if conditions:
            alternatives.append(" and ".join(conditions))
    return " or ".join(alternatives)
