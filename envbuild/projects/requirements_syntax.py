"""The syntax of a requirements file: its lines, options and paths."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from envbuild.model.request import without_secrets
from envbuild.projects.documents import unfenced
from envbuild.util.errors import BadInputError, did_you_mean, quoted

MAX_LINES = 100_000
_MAX_OPTION_LINE = 10_000
_COMMENT = re.compile(r"(?:^|\s)#")
_SHORT = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-i": "--index-url",
    "-f": "--find-links",
}
_WITH_VALUE = {*_SHORT.values(), "--extra-index-url", "--trusted-host", "--only-binary", "--hash"}
_WITH_VALUE |= {"--no-binary", "--use-feature", "--use-deprecated", "--config-settings"}
_WITH_VALUE |= {"--global-option", "--install-option"}
_FLAGS = {"--no-index", "--pre", "--prefer-binary", "--require-hashes", "--no-deps", "--upgrade"}
_FLAGS |= {"--no-build-isolation", "--no-cache-dir"}
_ARCHIVE = r"\.(whl|zip|tar\.gz|tgz|tar\.bz2)"


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines with continuations joined, comments cut and ``${VARIABLES}`` filled in."""
    pending: list[str] = []
    lines = unfenced(text).split("\n")
    if len(lines) > MAX_LINES:
        raise BadInputError(f"It has more lines than the limit, {MAX_LINES:,}.")
    for number, raw in enumerate([*lines, ""], start=1):
        line = _COMMENT.split(raw, maxsplit=1)[0].rstrip()
        pending.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        if joined := "".join(pending).strip():
            filled = re.sub(r"\$\{(\w+)\}", lambda m: os.environ.get(m[1], m[0]), joined)
            yield number - len(pending) + 1, filled
        pending = []


def check_spelling(text: str) -> None:
    """Say how pip spells conda's ``numpy=1.26``, or the ``numpy 1.26.4`` of ``pip list``."""
    if re.fullmatch(r"Package +Version.*", text):
        raise BadInputError("This is the table of `pip list`.", "Give what `pip freeze` prints.")
    if found := re.fullmatch(r"([A-Za-z][\w.-]*)(?:\s*=\s*|\s+)([0-9][\w.+*]*)", text):
        hint = f"Write it as for pip: {found[1]}=={found[2]}"
        raise BadInputError(f"{quoted(text)} is not a requirement.", hint)


def remove_legacy_wildcards(text: str) -> str:
    """pip took ``>=1.2.*`` until 2024."""
    return re.sub(r"(>=|<) *([0-9.]*[0-9])\.\*", r"\1\2", text)


def split_options(line: str) -> Iterator[tuple[str, str]]:
    if len(line) > _MAX_OPTION_LINE and "--hash" not in line[:10]:
        raise BadInputError(f"The line is longer than the limit, {_MAX_OPTION_LINE} characters.")
    try:
        # A backslash here is a Windows path, not an escape.
        is_long = len(line) > _MAX_OPTION_LINE
        words = iter(line.split() if is_long else shlex.split(line.replace("\\", "/")))
    except ValueError as error:
        raise BadInputError(f"{error}.") from error
    for word in words:
        if word[:2] in _SHORT:
            name, value = _SHORT[word[:2]], word[2:].removeprefix("=")
        else:
            name, _, value = word.partition("=")
            name = name.lower()
        if name not in _WITH_VALUE | _FLAGS:
            raise BadInputError(
                f"Unknown option {quoted(without_secrets(word).partition('=')[0])}.",
                did_you_mean(name, _WITH_VALUE | _FLAGS),
            )
        if name in _WITH_VALUE and not (value := value or next(words, "")):
            raise BadInputError(f"{name} needs a value.")
        yield name, value


def split_editable(line: str) -> tuple[bool, str]:
    found = re.match(r"-e\s*|--editable[=\s]\s*", line)
    return (True, line[found.end() :].strip("\"'")) if found else (False, line)


def located(text: str, folder: Path) -> str:
    """A requirement with its relative path, if it has one, starting at ``folder``."""
    named = re.match(r"[\w.-]++ *+(\[[^]]*\])? *+@ *", text)
    place, semicolon, marker = text[named.end() if named else 0 :].partition(";")
    place, bracket, extras = re.sub(r"^file:(?!/)", "", place.strip()).partition("[")
    place = place.replace("\\", "/")
    if ":" in place or not re.search(rf"^[.~]|/|{_ARCHIVE}$", place):
        return text
    path = os.path.abspath(folder / os.path.expanduser(place))
    suffix = bracket + extras or (named[1] or "" if named else "")
    return f"{path}{suffix}{f' ;{marker}' if semicolon else ''}"


without_idle_stars = remove_legacy_wildcards  # ALIAS
