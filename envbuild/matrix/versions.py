"""Parse and compare dotted versions: CUDA, cuDNN, Python, drivers and compute capabilities.

A *series* is the first two numbers of a version, such as ``12.6`` for ``12.6.3``. Most functions
are cached, because the resolver compares the same few versions many times.
"""

import re
from collections.abc import Iterable
from functools import cache

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envbuild.util.errors import BadInputError, quoted

_COMPACT_SERIES = re.compile(r"cu([0-9]{1,2})([0-9])|(?:cp|py)([23])([0-9]{1,2})")
_DOTTED_SERIES = re.compile(r"(?:v|==?)?([0-9]{1,4}(?:\.[0-9]{1,4}){0,3})(?:\.[x*])?")
# No Python series has had this many patch releases.
_MAX_PYTHON_PATCH = 40

UNKNOWN_VERSION = "0"
"""Stands for the version of a source package that is known only after its build."""


@cache
def parse_version(text: str) -> Version:
    """Return a version that can be compared. MATLAB's ``R2024b`` is read as ``2024b``."""
    return Version(text.removeprefix("R"))


def version_series(text: str) -> str:
    """Return the first two numbers of a version: ``12.6`` for ``12.6.3``."""
    return ".".join(text.split(".")[:2])


def sm_name(capability: str) -> str:
    """Return NVIDIA's name for a compute capability: ``sm_86`` for ``8.6``."""
    return "sm_" + capability.replace(".", "")


def assumed_python_release(python: str) -> str:
    """Return a stand-in full version for a Python series: ``3.12.15`` for ``3.12``.

    It is used until the real version is known. The patch number is high because an image always
    gets the latest release of its series.
    """
    return f"{python}.15"


@cache
def is_in_series(text: str, series: str | None) -> bool:
    """Return whether two versions are equal, comparing only as many numbers as the shorter has.

    ``12.6`` matches ``12`` and ``12.6.3``, but not ``12.4``. If ``series`` is None, return True.
    """
    if series is None:
        return True
    pairs = zip(parse_version(text).release, parse_version(series).release, strict=False)
    return all(left == right for left, right in pairs)


@cache
def is_in_range(text: str, bounds: tuple[str, str]) -> bool:
    """Return whether the version ``text`` lies between the two ``bounds``, both included."""
    lowest, highest = bounds
    return parse_version(lowest) <= parse_version(text) <= parse_version(highest)


@cache
def satisfies_specifier(text: str, specifier: str) -> bool:
    """Return whether a version satisfies a specifier such as ``>=8.1,<9``."""
    return SpecifierSet(specifier).contains(parse_version(text), prereleases=True)


@cache
def allows_python_series(specifier: str, python: str) -> bool:
    """Return whether a specifier such as ``>=3.8.1`` allows some release of a Python series."""
    return any(
        satisfies_specifier(f"{python}.{patch}", specifier) for patch in range(_MAX_PYTHON_PATCH)
    )


def lower_bounds(specifier: SpecifierSet) -> list[Version]:
    """Return the minimum versions that a specifier sets: ``[1.2]`` for ``>=1.2,<2``."""
    return [
        parse_version(clause.version.removesuffix(".*"))
        for clause in specifier
        if clause.operator in ("==", "~=", ">=", ">")
    ]


def oldest_recent_release(releases: Iterable[str]) -> Version:
    """Return the oldest release that counts as recent, which is the third newest of ``releases``.

    Callers compare an unknown version with the result. If the unknown version is newer, it may be a
    release that envbuild has not seen yet. If it is older, it is probably a typing mistake.
    """
    three_newest = sorted(set(map(parse_version, releases)))[-3:]
    return three_newest[0]


def format_version_range(versions: Iterable[str]) -> str:
    """Return the lowest and the highest version as ``3.9-3.12``, or the only version."""
    ordered = sorted(versions, key=parse_version)
    if ordered[0] == ordered[-1]:
        return ordered[0]
    return f"{ordered[0]}-{ordered[-1]}"


def parse_series(text: str | None, what: str, example: str) -> str | None:
    """Normalise a version that a user typed: ``v12.6`` and ``cu126`` both become ``12.6``.

    ``12.x`` becomes ``12``, and None stays None. Raise ``BadInputError`` if the text is not a
    version. The error names ``what`` was expected (such as "CUDA"), and shows ``example``.
    """
    if text is None:
        return None
    cleaned = text.strip().lower()
    compact = _COMPACT_SERIES.fullmatch(cleaned)
    if compact:
        return ".".join(number for number in compact.groups() if number)
    dotted = _DOTTED_SERIES.fullmatch(cleaned)
    if not dotted:
        raise BadInputError(f"{quoted(text)} is not a {what} version.", f"Write it like {example}.")
    return str(parse_version(dotted[1]))
