"""Parse the range of Python versions that a file asks for."""

import re

from packaging.specifiers import SpecifierSet

from envbuild.model.requirement import parse_requirement
from envbuild.projects.requirements_syntax import remove_legacy_wildcards
from envbuild.util.errors import BadInputError, quoted

_EXACT_PIN = re.compile(r"==([0-9]{1,4}(?:\.[0-9]{1,4})?)[0-9.*]*")


def parse_python_range(text: str) -> str:
    """Return the version specifier for text such as ``>=3.9`` or ``3.10.4``.

    A single version allows its whole series, so ``3.10.4`` gives ``==3.10.*``. That is because an
    image has the newest release of a series.
    """
    text = text.strip()
    if not text:
        return ""
    operator = "==" if text[0].isdecimal() else ""
    requirement = parse_requirement(remove_legacy_wildcards(f"python{operator}{text}"))
    if requirement.name != "python":
        message = f"{quoted(text)} is not a range of Python versions."
        raise BadInputError(message, "Write it like >=3.10")
    series = pinned_series(requirement.specifier)
    return f"=={series}.*" if series else str(requirement.specifier)


def pinned_series(specifier: SpecifierSet) -> str | None:
    """Return ``3.10`` for a pin such as ``==3.10.4``, and None for any other specifier."""
    pin = _EXACT_PIN.fullmatch(str(specifier))
    return pin[1] if pin else None
