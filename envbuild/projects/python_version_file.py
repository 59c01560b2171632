"""Read ``.python-version``, as pyenv and uv write it."""

import re

from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.file_format import DependencyFile
from envbuild.projects.python_range import parse_python_range
from envbuild.util.errors import quoted

PYTHON_VERSION_FILE = ".python-version"
# For example: 3.12, 3.12.4, cpython@3.12, cpython-3.12.4-macos-aarch64-none or 3.12.4/envs/app.
_VERSION = re.compile(
    r"(?:c?python[-@ ]?|v)?(?P<series>[23](?:\.[0-9]{1,2})?)(?![0-9])(?:[.a-z+/-].*)?",
    re.IGNORECASE,
)


def read_python_version_file(file: DependencyFile) -> DeclaredDependencies:
    """Return the Python that the file's first entry names. Later entries are only fallbacks."""
    declared = DeclaredDependencies()
    lines = [line.partition("#")[0].strip(" \t\"'") for line in file.text.split("\n")]
    entry = next(filter(None, lines), "")
    version = _VERSION.fullmatch(entry)
    if version:
        declared.default_python = f"=={version['series']}.*"
    elif entry.startswith(("<", ">", "=", "~", "!")):
        declared.default_python = parse_python_range(entry)
    elif entry:
        # pyenv also takes the name of a virtual environment.
        declared.notes.append(f"{quoted(entry)} names no version of CPython, so it is ignored.")
    return declared
