"""Which files a ``.dockerignore`` excludes, by the rules of Docker's ``moby/patternmatcher``.

The docker SDK's own matcher differs from Docker: it ignores case, has no escapes, and misses the
files below a folder that ``**/name`` matches.
"""

import os
import posixpath
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from envbuild.projects.files.gitignore import read_ignore_file
from envbuild.util.errors import BadInputError, quoted

_TOKEN = re.compile(r"\*\*/?|\\.|\[(?:\\.|[^]\\])+\]|.", re.DOTALL)
_WILDCARDS = re.compile(r"[*?[\\]")


class _Rule(NamedTuple):
    pattern: str
    expression: re.Pattern[str]
    """Matches what the pattern names, and everything below that."""
    is_exception: bool


@dataclass(frozen=True)
class DockerIgnoreRules:
    context: Path
    """The folder that holds the file. Patterns are relative to it."""
    rules: tuple[_Rule, ...]

    @classmethod
    def read(cls, context: Path, package: Path) -> "DockerIgnoreRules":
        """Read the file in ``context`` as it applies to ``package``, a folder within it.

        A rule that excludes the whole package is dropped, since it was written for another image.
        """
        file = context / ".dockerignore"
        rules = []
        for line in os.fsdecode(read_ignore_file(file)).split("\n"):
            if line.strip() and not line.startswith("#"):
                rules.append(_parse_rule(line.strip(), file))
        found = cls(context, tuple(rules))
        if package == context or not found.excludes(package, is_folder=True):
            return found
        name = package.relative_to(context).as_posix()
        return replace(found, rules=tuple(r for r in rules if not r.expression.fullmatch(name)))

    def excludes(self, path: Path, *, is_folder: bool) -> bool:
        """Return whether a file is excluded, or a folder with everything in it."""
        if not self.rules:
            return False
        name = path.relative_to(self.context).as_posix()
        for rule in reversed(self.rules):
            if rule.expression.fullmatch(name):
                return not rule.is_exception
            if is_folder and rule.is_exception and _may_match_below(rule.pattern, name):
                return False
        return False


def _parse_rule(line: str, file: Path) -> _Rule:
    pattern = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
    tokens = _TOKEN.findall(pattern)
    invalid = BadInputError(f"{file} has an invalid pattern: {quoted(line)}.", "Correct it.")
    if line == "!" or "[" in tokens or "\\" in tokens:
        raise invalid
    parts = [_translate(token) for token in tokens]
    if tokens[-1:] == ["**"]:
        parts[-1] = ".*"
    if tokens[:1] == ["**"] and not _WILDCARDS.search(pattern[2:]):
        # Docker takes "**.log" for a plain suffix.
        parts[0] = ".*"
    try:
        with warnings.catch_warnings(action="ignore"):
            expression = re.compile("".join(parts) + "(?:/.*)?", re.DOTALL)
    except re.error as error:
        raise invalid from error
    return _Rule(pattern, expression, line.startswith("!"))


def _translate(token: str) -> str:
    """Return the regular expression for one wildcard, character class or character."""
    if token.startswith("**"):
        return "(?:.*/)?"
    if token == "*":
        return "[^/]*"
    if token == "?":
        return "[^/]"
    if token.startswith("["):
        return token
    return re.escape(token[-1])


def _may_match_below(pattern: str, folder: str) -> bool:
    """Return whether a pattern can match something inside a folder."""
    pattern_parts = pattern.split("/")
    folder_parts = PurePosixPath(folder).parts
    for part, name in zip(pattern_parts, folder_parts, strict=False):
        if "**" in part:
            return True
        if part != name and not _WILDCARDS.search(part):
            return False
    return len(pattern_parts) > len(folder_parts)
