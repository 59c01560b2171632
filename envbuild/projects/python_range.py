"""The Python versions that a file asks for."""

import re

from envbuild.model.request import parse_requirement
from envbuild.projects.requirements_syntax import remove_legacy_wildcards
from envbuild.util.errors import BadInputError, quoted

SERIES_PIN = re.compile(r"==([0-9]{1,4}(?:\.[0-9]{1,4})?)[0-9.*]*")


def parse_python_range(stated: str) -> str:
    """Return a specifier. One version means its series, since an image has the last release."""
    stated = stated.strip()
    if not stated:
        return ""
    operator = "==" if stated[0].isdecimal() else ""
    requirement = parse_requirement(remove_legacy_wildcards(f"python{operator}{stated}"))
    if requirement.name != "python":
        raise BadInputError(f"{quoted(stated)} is not a range of Pythons.", "Write it like >=3.10")
    pin = SERIES_PIN.fullmatch(str(requirement.specifier))
    return f"=={pin[1]}.*" if pin else str(requirement.specifier)
