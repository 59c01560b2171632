"""Parse the syntax of pip's requirements files: lines, options and paths."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from envbuild.projects.documents import strip_markdown_fence
from envbuild.util.errors import BadInputError, did_you_mean, quoted
from envbuild.util.secret_files import strip_url_secrets

_MAX_LINES = 100_000
_MAX_OPTIONS_LENGTH = 10_000
_COMMENT = re.compile(r"(?:^|\s)#")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_NAME_BEFORE_URL = re.compile(r"[\w.-]++ *+(?P<extras>\[[^]]*\])? *+@ *")
_LOOKS_LIKE_PATH = re.compile(r"^[.~]|/|\.(whl|zip|tar\.gz|tgz|tar\.bz2)$")
_SHORT_OPTIONS = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-i": "--index-url",
    "-f": "--find-links",
}
_OPTIONS_WITH_VALUE = {
    *_SHORT_OPTIONS.values(),
    *("--extra-index-url", "--trusted-host", "--only-binary", "--no-binary", "--hash"),
    *("--use-feature", "--use-deprecated"),
    *("--config-settings", "--global-option", "--install-option"),
}
_KNOWN_OPTIONS = {
    *_OPTIONS_WITH_VALUE,
    *("--no-index", "--pre", "--prefer-binary", "--require-hashes", "--no-deps", "--upgrade"),
    *("--no-build-isolation", "--no-cache-dir"),
}


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each non-empty line with its line number.

    Continuation lines are joined, comments are removed and ``${VARIABLES}`` are expanded.
    """
    physical_lines = strip_markdown_fence(text).split("\n")
    if len(physical_lines) > _MAX_LINES:
        raise BadInputError(f"It has more lines than the limit, {_MAX_LINES:,}.")
    parts: list[str] = []
    # The extra empty line ends a continuation on the last line of the file.
    for number, physical_line in enumerate([*physical_lines, ""], start=1):
        line = _COMMENT.split(physical_line, maxsplit=1)[0].rstrip()
        parts.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        joined = "".join(parts).strip()
        if joined:
            first_number = number - len(parts) + 1
            yield first_number, _VARIABLE.sub(_expand_variable, joined)
        parts = []


def _expand_variable(match: re.Match[str]) -> str:
    """Return a variable's value. As in pip, a variable that is not set stays as written."""
    return os.environ.get(match[1], match[0])


def refuse_other_tools_syntax(text: str) -> None:
    """Raise for conda's ``numpy=1.26`` or ``pip list``'s ``numpy 1.26``, and suggest pip's form."""
    if re.fullmatch(r"Package +Version.*", text):
        raise BadInputError("This is the table of `pip list`.", "Give what `pip freeze` prints.")
    match = re.fullmatch(r"([A-Za-z][\w.-]*)(?:\s*=\s*|\s+)([0-9][\w.+*]*)", text)
    if match:
        hint = f"Write it as for pip: {match[1]}=={match[2]}"
        raise BadInputError(f"{quoted(text)} is not a requirement.", hint)


def remove_legacy_wildcards(text: str) -> str:
    """Turn ``>=1.2.*`` into ``>=1.2``. The first is invalid, but pip accepted it until 2024."""
    return re.sub(r"(>=|<) *([0-9.]*[0-9])\.\*", r"\1\2", text)


def split_options(line: str) -> Iterator[tuple[str, str]]:
    """Yield the long name and the value of each option on a line. A flag has an empty value."""
    words = iter(_split_words(line))
    for word in words:
        if word[:2] in _SHORT_OPTIONS:
            name = _SHORT_OPTIONS[word[:2]]
            value = word[2:].removeprefix("=")
        else:
            name, _, value = word.partition("=")
            name = name.lower()
        if name not in _KNOWN_OPTIONS:
            shown = strip_url_secrets(word).partition("=")[0]
            hint = did_you_mean(name, _KNOWN_OPTIONS)
            raise BadInputError(f"Unknown option {quoted(shown)}.", hint)
        if name in _OPTIONS_WITH_VALUE:
            value = value or next(words, "")
            if not value:
                raise BadInputError(f"{name} needs a value.")
        yield name, value


def _split_words(line: str) -> list[str]:
    if len(line) > _MAX_OPTIONS_LENGTH:
        # Only a list of hashes is this long. It has no quotes, and shlex would be slow on it.
        if "--hash" in line[:10]:
            return line.split()
        raise BadInputError(f"The line is longer than the limit, {_MAX_OPTIONS_LENGTH} characters.")
    try:
        # A backslash here is part of a Windows path, not an escape.
        return shlex.split(line.replace("\\", "/"))
    except ValueError as error:
        raise BadInputError(f"{error}.") from error


def split_editable(line: str) -> tuple[str, str]:
    """Split ``-e ./app`` into ``("-e ", "./app")``. The flag is empty if the line has none."""
    flag = re.match(r"-e\s*|--editable[=\s]\s*", line)
    if not flag:
        return "", line
    return "-e ", line[flag.end() :].strip("\"'")


def with_absolute_path(requirement: str, folder: Path) -> str:
    """Return a requirement with its relative path, if it has one, resolved against ``folder``."""
    name = _NAME_BEFORE_URL.match(requirement)
    rest = requirement[name.end() :] if name else requirement
    location, semicolon, marker = rest.partition(";")
    location = re.sub(r"^file:(?!/)", "", location.strip())
    location, bracket, extras = location.partition("[")
    location = location.replace("\\", "/")
    if ":" in location or not _LOOKS_LIKE_PATH.search(location):
        return requirement

    resolved = os.path.abspath(folder / os.path.expanduser(location))
    if bracket:
        resolved += bracket + extras
    elif name and name["extras"]:
        resolved += name["extras"]
    if semicolon:
        resolved += f" ;{marker}"
    return resolved
