"""Parse a package's core metadata: a wheel's ``METADATA`` file, or an sdist's ``PKG-INFO``."""

import re
import zipfile
from typing import NamedTuple

from packaging.metadata import parse_email
from packaging.utils import canonicalize_name


class CoreMetadata(NamedTuple):
    """The metadata fields that envbuild uses, unvalidated because old packages break the rules."""

    name: str | None
    version: str | None
    requires_python: str | None
    requirements: tuple[str, ...]
    extras: tuple[str, ...]
    """The normalised names of the extras that the package declares."""


def read_wheel_metadata(wheel: zipfile.ZipFile) -> str:
    """Return the text of a wheel's ``METADATA``, which is empty if the wheel has none."""
    for name in wheel.namelist():
        if re.fullmatch(r"[^/]+\.dist-info/METADATA", name):
            return wheel.read(name).decode("utf-8", "replace")
    return ""


def parse_core_metadata(text: str) -> CoreMetadata:
    """Parse the text of a ``METADATA`` or ``PKG-INFO`` file. Missing fields are None or empty."""
    fields, unparsed = parse_email(text)

    def first_of_repeated(header: str) -> str | None:
        # packaging does not choose between two values of a field that should appear once.
        return unparsed.get(header, [None])[0]

    return CoreMetadata(
        name=fields.get("name") or first_of_repeated("name"),
        version=fields.get("version") or first_of_repeated("version"),
        requires_python=fields.get("requires_python") or first_of_repeated("requires-python"),
        requirements=tuple(fields.get("requires_dist", ())),
        extras=tuple(canonicalize_name(extra) for extra in fields.get("provides_extra", ())),
    )


def parse_egg_requirements(text: str) -> list[str]:
    """Convert the ``requires.txt`` of an ``.egg-info`` folder to PEP 508 requirements.

    setuptools lists conditional requirements under headings of the form ``[extra:marker]``.
    """
    requirements = []
    conditions: list[str] = []
    for raw_line in text.splitlines():
        line = raw_line.strip()
        if line.startswith("["):
            extra, _, marker = line.strip("[]").partition(":")
            conditions = []
            if extra:
                conditions.append(f"extra == '{extra}'")
            if marker:
                conditions.append(f"({marker})")
        elif line and conditions:
            requirements.append(f"{line}; {' and '.join(conditions)}")
        elif line:
            requirements.append(line)
    return requirements
