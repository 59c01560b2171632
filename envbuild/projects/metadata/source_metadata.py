"""A source's name, version and requirements, from whichever of its files states them."""

import configparser
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.parser import HeaderParser
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from envbuild.model.request import without_secrets
from envbuild.projects.declared_dependencies import Declared
from envbuild.projects.documents import toml_document
from envbuild.projects.markers import requirement_or_none, with_marker
from envbuild.projects.metadata.distribution_metadata import egg_requirements
from envbuild.projects.metadata.setup_py import ListedIn, Script
from envbuild.projects.pyproject.dependency_lists import (
    Entry,
    IncludedFile,
    read_dependency_lists,
    read_requires_python,
)
from envbuild.projects.python_range import parse_python_range
from envbuild.projects.requirements_syntax import without_idle_stars
from envbuild.util.errors import BadInputError, quoted

Texts = Mapping[str, str]
"""Every file of a source by its path, with the text of those that may describe it."""

_MAX_INCLUDE_DEPTH = 3
_VERSION = re.compile(r"""(?m)^(?:__version__|version|VERSION)\b[^=\n]*= *["']([0-9][^"']*)["']""")


class SourceMetadata(NamedTuple):
    """None stands for not stated."""

    name: str | None = None
    version: str | None = None
    python: str | None = None
    requires: tuple[str, ...] | None = None
    """:func:`declared` adds those of the extras, with the extra in their marker."""
    setup_requires: tuple[str, ...] | None = None
    extras: Mapping[str, tuple[str, ...]] | None = None
    """The requirements of each extra, by its normalised name."""


def declared(texts: Texts, pyproject: dict[str, Any], script: Script) -> SourceMetadata:
    """Take each value from the first file that states it."""
    published = _from_sdist(texts)
    found = [published, _from_script(script, texts), _from_config(texts)]
    try:
        found.insert(1, _from_pyproject(pyproject, texts))
    except BadInputError:
        # What the project's own build tool wrote is enough.
        if published.requires is None:
            raise
    first: list[Any] = [
        next((v for v in each if v is not None), None) for each in zip(*found, strict=True)
    ]
    result = SourceMetadata(*first)
    requires = list(result.requires or ())
    if published.requires is None:
        requires += [line for lines in (result.extras or {}).values() for line in lines]
    python = None
    with suppress(BadInputError):
        python = parse_python_range(result.python or "") or None
    return result._replace(
        version=result.version or _version_in_code(texts, result.name),
        python=python,
        requires=tuple(requires),
    )


def read_pyproject(texts: Texts) -> dict[str, Any]:
    try:
        return toml_document(texts.get("pyproject.toml", ""))
    except BadInputError as error:
        reason = error.__cause__ or error
        raise BadInputError(f"its pyproject.toml is not valid ({reason})") from error


def table(document: object, *keys: str) -> dict[str, Any]:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def lines_of(value: object, texts: Texts, depth: int = 0) -> Iterator[str]:
    """The requirements in a text, in a list of any depth, or in the files that it stands for."""
    if isinstance(value, ListedIn):
        for file in value.files[:1]:
            yield from _in_file(file, texts, depth)
    elif isinstance(value, list):
        for item in value:
            yield from lines_of(item, texts, depth)
    elif isinstance(value, str):
        lines = (
            re.sub(r"(^|\s)#.*| --hash\S+|\\$", "", line).strip() for line in value.splitlines()
        )
        yield from filter(None, lines)


def _in_file(path: str, texts: Texts, depth: int) -> Iterator[str]:
    for line in lines_of(texts.get(posixpath.normpath(path), ""), texts):
        include = re.fullmatch(r"(?:-r|--requirement[= ]) *(.+)", line)
        if include and depth < _MAX_INCLUDE_DEPTH:
            inner = posixpath.join(posixpath.dirname(path), include[1])
            yield from _in_file(inner, texts, depth + 1)
        elif not line.startswith("-"):
            yield line


def _requirements(listed: object, texts: Texts) -> tuple[str, ...]:
    return tuple(map(without_idle_stars, lines_of(listed, texts)))


def _extras(extras: object, texts: Texts) -> dict[str, tuple[str, ...]]:
    """Return each extra's requirements. setuptools lets a marker follow its name, after a colon."""
    found: dict[str, tuple[str, ...]] = {}
    for key, listed in table(extras).items():
        extra, _, marker = key.partition(":")
        extra = canonicalize_name(extra)
        lines = list(found.get(extra, ()))
        for requirement in filter(None, map(requirement_or_none, lines_of(listed, texts))):
            with suppress(BadInputError):
                lines.append(str(with_marker(requirement, marker, extra and f'extra == "{extra}"')))
        # A list that setup.py computes is unknown, which is not the same as empty.
        if lines or not isinstance(listed, ListedIn):
            found[extra] = tuple(lines)
    return found


def _text(value: object) -> str | None:
    return value.strip() or None if isinstance(value, str) else None


def _from_sdist(texts: Texts) -> SourceMetadata:
    if "PKG-INFO" not in texts:
        return SourceMetadata()
    headers = HeaderParser().parsestr(texts["PKG-INFO"])
    requires = tuple(headers.get_all("Requires-Dist", ())) or None
    if requires is None and (egg := _own_egg_info(texts, headers["Name"])):
        requires = tuple(egg_requirements(texts.get(f"{egg}/requires.txt", "")))
    return SourceMetadata(headers["Name"], headers["Version"], headers["Requires-Python"], requires)


def _own_egg_info(texts: Texts, name: str | None) -> str | None:
    """Return the package's ``.egg-info`` folder. A vendored package may have left its own."""
    for path in sorted(texts):
        found = re.fullmatch(r"((?:[^/]+/)?([^/]+)\.egg-info)/(PKG-INFO|requires\.txt)", path)
        if found and (name is None or _comparable(found[2]) == _comparable(name)):
            return found[1]
    return None


def _comparable(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.strip().lower())


def _from_pyproject(pyproject: dict[str, Any], texts: Texts) -> SourceMetadata:
    def first(key: str) -> str | None:
        sections = (table(pyproject, "project"), table(pyproject, "tool", "poetry"))
        return next(filter(None, (_text(section.get(key)) for section in sections)), None)

    def listed(entries: list[Entry]) -> list[object]:
        for entry in entries:
            if isinstance(entry, str) and not requirement_or_none(entry):
                raise BadInputError(f"{quoted(without_secrets(entry))} is not a requirement.")
        return [ListedIn((e.path,)) if isinstance(e, IncludedFile) else e for e in entries]

    try:
        lists = read_dependency_lists(pyproject, Declared())
        python = read_requires_python(pyproject) or None
        extras = {name: listed(entries) for name, entries in lists.extras.items()}
        main = None if lists.main is None else listed(lists.main)
    except BadInputError as error:
        reason = error.message.removesuffix(".")
        raise BadInputError(f"its pyproject.toml is not valid ({reason})") from error
    return SourceMetadata(
        first("name"),
        first("version"),
        python,
        None if main is None else _requirements(main, texts),
        extras=_extras(extras, texts) or None,
    )


def _from_script(script: Script, texts: Texts) -> SourceMetadata:
    plain = script.argument("install_requires")
    if isinstance(plain, ListedIn) and not plain.files:
        named = script.requirement_files()
        plain = ListedIn(("requirements.txt",) if "requirements.txt" in named else named)
    extras = _extras(script.argument("extras_require"), texts)
    name, version, python = (
        _text(script.argument(k)) for k in ("name", "version", "python_requires")
    )
    setup = tuple(lines_of(script.argument("setup_requires"), texts))
    return SourceMetadata(
        name, version, python, _requirements(plain, texts) or None, setup or None, extras or None
    )


def _from_config(texts: Texts) -> SourceMetadata:
    config = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error):
        config.read_string(texts.get("setup.cfg", "").replace("\r", "\n"))

    def option(section: str, key: str) -> str | None:
        # Older files write a dash for each underscore.
        older = config.get(section, key.replace("_", "-"), fallback=None)
        return _text(config.get(section, key, fallback=older))

    def listed(value: str | None) -> object:
        if value and value.startswith("file:"):
            return [ListedIn((file.strip(),)) for file in value.removeprefix("file:").split(",")]
        return value

    section = "options.extras_require"
    extras = {k: listed(v) for k, v in config.items(section)} if section in config else {}
    version = option("metadata", "version")
    return SourceMetadata(
        option("metadata", "name"),
        version if version and version[0].isdigit() else None,
        option("options", "python_requires"),
        _requirements(listed(option("options", "install_requires")), texts),
        tuple(lines_of(option("options", "setup_requires"), texts)),
        _extras(extras, texts),
    )


def _version_in_code(texts: Texts, name: str | None) -> str | None:
    """Where scripts and backends commonly look it up."""
    module = re.sub(r"[-.]", "_", name or "").lower()
    for folder in (f"{module}/", f"src/{module}/", ""):
        for file in ("version.py", "_version.py", "__version__.py", "__about__.py", "__init__.py"):
            if found := _VERSION.search(texts.get(folder + file, "")):
                return found[1]
        for file in ("version.txt", "VERSION", "VERSION.txt"):
            if found := re.fullmatch(r"\s*([0-9]\S*)\s*", texts.get(folder + file, "")):
                return found[1]
    return None
