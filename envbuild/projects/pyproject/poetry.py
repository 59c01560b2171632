"""Poetry's table in a ``pyproject.toml``."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.markers import try_parse_requirement, with_marker
from envbuild.projects.pyproject.poetry_versions import (
    parse_alternatives,
    python_marker,
    python_specifier,
)
from envbuild.projects.pyproject.table_values import table, texts
from envbuild.projects.version_unions import NARROWED, join_alternatives
from envbuild.util.errors import BadInputError, did_you_mean, quoted

MAIN_GROUP = ""
_KEYS = {"version", "python", "platform", "markers", "optional", "extras", "source", "url"}
_KEYS |= {"git", "branch", "tag", "rev", "subdirectory", "path", "file", "develop", "editable"}
_KEYS |= {"allow-prereleases", "allows-prereleases"}


class PoetryDependency(NamedTuple):
    """One constraint of one package. A package may have several, for different markers."""

    name: str
    group: str
    fields: dict[str, Any]

    @property
    def marker(self) -> str | None:
        conditions = texts(self.fields, "markers")
        conditions += map(_platform_marker, texts(self.fields, "platform"))
        conditions.append(python_marker(self.name, self.fields.get("python", "*")) or "")
        return " and ".join(f"({text})" for text in conditions if text) or None

    def requirement(self, found: DeclaredDependencies) -> Requirement:
        """Return it without its path, URL or index, which ``DependencySources`` adds."""
        versions = join_alternatives(parse_alternatives(self.name, self.fields.get("version", "*")))
        if not versions.is_exact:
            found.changed.append((NARROWED, f"{self.name} {versions.specifier}"))
        if self.fields.get("allow-prereleases"):
            start = "Despite allow-prereleases, these get a final release if one fits"
            found.changed.append((start, self.name))
        extras = ",".join(texts(self.fields, "extras"))
        requirement = try_parse_requirement(f"{self.name}[{extras}]{versions.specifier}")
        if requirement is None:
            raise BadInputError(f"The name or the extras of {quoted(self.name)} are invalid.")
        return with_marker(requirement, self.marker)


def read_poetry_dependencies(poetry: dict[str, Any]) -> Iterator[PoetryDependency]:
    """Yield the dependencies of every group."""
    tables = [(MAIN_GROUP, table(poetry, "dependencies"))]
    tables.append(("dev", table(poetry, "dev-dependencies")))
    for group in table(poetry, "group"):
        tables.append((canonicalize_name(group), table(poetry, "group", group, "dependencies")))
    for group, entries in tables:
        for name, value in entries.items():
            if canonicalize_name(name) == "python":
                continue
            for entry in value if isinstance(value, list) else [value]:
                fields = entry if isinstance(entry, dict) else {"version": entry}
                # With a misspelt `path` or `git`, the package would come from the index.
                for key in sorted(fields.keys() - _KEYS):
                    message = f"The dependency {quoted(name)} has the unknown key {quoted(key)}."
                    raise BadInputError(message, did_you_mean(key, _KEYS))
                yield PoetryDependency(canonicalize_name(name), group, fields)


def read_poetry_python(poetry: dict[str, Any]) -> str:
    for name, value in table(poetry, "dependencies").items():
        if canonicalize_name(name) == "python":
            return python_specifier(value.get("version", "*") if isinstance(value, dict) else value)
    return ""


def read_poetry_extras(poetry: dict[str, Any], found: DeclaredDependencies) -> dict[str, list[str]]:
    """Return each extra's requirements. An extra only selects among the main dependencies."""
    main = [each for each in read_poetry_dependencies(poetry) if each.group == MAIN_GROUP]
    listed = table(poetry, "extras")
    extras: dict[str, list[str]] = {}
    for extra in listed:
        lines = extras.setdefault(canonicalize_name(extra), [])
        for text in texts(listed, extra):
            name = canonicalize_name(text.partition("[")[0].strip())
            selected = [dependency for dependency in main if dependency.name == name]
            lines += [str(dependency.requirement(found)) for dependency in selected]
            if not selected:
                start = "As in Poetry, these are left out of extras, since they are no dependencies"
                found.changed.append((start, name))
    return extras


def _platform_marker(constraint: str) -> str:
    """Translate ``linux``, ``!=win32`` or ``linux || darwin``."""
    alternatives = []
    for alternative in re.split(r"\|\|?", constraint):
        clauses = re.findall(r"(!=)?\s*(\w+)", alternative)
        conditions = [f"sys_platform {operator or '=='} '{name}'" for operator, name in clauses]
        alternatives.append(" and ".join(conditions))
    return " or ".join(filter(None, alternatives))
