"""Dotted numbers: CUDA series, Pythons, compute capabilities and drivers."""

import re
from collections.abc import Iterable
from functools import cache

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envbuild.util.errors import BadInputError, quoted


@cache
def version(text: str) -> Version:
    """Remembered, since the resolver compares the same few many times.

    A release named by its year, such as ``R2024b``, sorts rightly once its letter is gone.
    """
    return Version(text.removeprefix("R"))


def series(text: str) -> str:
    """``12.6`` for ``12.6.3``."""
    return ".".join(text.split(".")[:2])


def late_release(python: str) -> str:
    """Stands for the last release of a Python series, which is what an image has."""
    return f"{python}.15"


@cache
def in_series(text: str, wanted: str | None) -> bool:
    """Whether two versions agree as far as both go: ``12.6`` is in ``12`` and in ``12.6.3``."""
    if wanted is None:
        return True
    return all(a == b for a, b in zip(version(text).release, version(wanted).release, strict=False))


@cache
def within(text: str, span: tuple[str, str]) -> bool:
    """Whether a version lies between two others, both included."""
    return version(span[0]) <= version(text) <= version(span[1])


@cache
def satisfies(text: str, specifier: str) -> bool:
    """Whether a version meets a specifier such as ``>=8.1,<9``."""
    return SpecifierSet(specifier).contains(version(text), prereleases=True)


@cache
def admits_series(specifier: str, wanted: str) -> bool:
    """Whether a specifier such as ``>=3.8.1`` allows some release of a Python series."""
    return any(satisfies(f"{wanted}.{patch}", specifier) for patch in range(40))


def floors(specifier: SpecifierSet) -> list[Version]:
    """The version that each clause starts at, for those with a lower bound."""
    bounded = (clause for clause in specifier if clause.operator in ("==", "~=", ">=", ">"))
    return [version(clause.version.removesuffix(".*")) for clause in bounded]


def span(versions: Iterable[str]) -> str:
    """``3.9-3.12`` for those and the ones between."""
    known = sorted(versions, key=version)
    return "-".join(dict.fromkeys([known[0], known[-1]]))


def parse_series(text: str | None, what: str, example: str) -> str | None:
    """A version as the user typed it: ``12``, ``12.x``, ``12.6``, ``v12.6`` or ``cu126``."""
    if text is None:
        return None
    cleaned = text.strip().lower()
    if packed := re.fullmatch(r"cu([0-9]{1,2})([0-9])|(?:cp|py)([23])([0-9]{1,2})", cleaned):
        return ".".join(part for part in packed.groups() if part)
    found = re.fullmatch(r"(?:v|==?)?([0-9]{1,4}(?:\.[0-9]{1,4}){0,3})(?:\.[x*])?", cleaned)
    if not found:
        raise BadInputError(f"{quoted(text)} is not a {what} version.", f"Write it like {example}.")
    return str(version(found[1]))
