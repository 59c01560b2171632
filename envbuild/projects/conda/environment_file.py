"""Read conda's ``environment.yml``, and the output of ``conda list --export`` or ``--explicit``."""

import re
from collections.abc import Iterator

from packaging.utils import canonicalize_name

from envbuild.matrix.tables import Matrix
from envbuild.model.request import MAX_REQUIREMENTS
from envbuild.projects.conda.specs import MAX_SPEC_LENGTH, translate_conda_specs
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import parse_yaml
from envbuild.projects.requirements_syntax import logical_lines
from envbuild.util.errors import BadInputError

_KNOWN_SECTIONS = {"name", "channels", "dependencies", "prefix", "variables", "platforms"}
_LINUX_SELECTORS = ("sel(linux)", "sel(unix)")
_EXPORT_LINE = re.compile(r"^ *(@EXPLICIT|[\w.-]+=[\w.+!]+=[\w.]+) *$", re.MULTILINE)
# The groups are the package's name, version and build string.
_PACKAGE_URL = re.compile(r".*/([^/]+)-([^/-]+)-([^/-]+)\.(?:conda|tar\.bz2)(?:#.*)?")
_PINNED_REQUIREMENT = re.compile(r"[\w.-]+ *(\[.*?\])? *[=<>~@]")


def is_conda_export(text: str) -> bool:
    """Return whether a text file came from ``conda list --export`` or ``--explicit``."""
    return bool(_EXPORT_LINE.search(text))


def read_conda_export(text: str, matrix: Matrix) -> DeclaredDependencies:
    """Read the output of ``conda list --export`` or ``conda list --explicit``."""
    specs = []
    for _, line in logical_lines(text):
        url = _PACKAGE_URL.fullmatch(line[:MAX_SPEC_LENGTH])
        if url:
            specs.append("=".join(url.groups()))
        elif line != "@EXPLICIT":
            specs.append(line)
    return translate_conda_specs(specs, matrix, is_export=True)


def read_environment_yml(text: str, matrix: Matrix) -> DeclaredDependencies:
    """Read an ``environment.yml``, with both its conda packages and its ``pip:`` list."""
    document = parse_yaml(text)
    if "dependencies" not in document:
        raise BadInputError(
            "It has no dependencies section, so it is not a conda environment file.",
            "-r reads a requirements file, a pyproject.toml or an environment.yml.",
        )
    specs = []
    pip_lines = []
    for key, value in _dependency_entries(document["dependencies"]):
        if key is None or key in _LINUX_SELECTORS:
            specs.append(_expect_text(value))
        elif key == "pip":
            pip_lines += [_expect_text(line) for line in _expect_list(value, "pip")]
        elif not key.startswith("sel("):
            # People also write `python: 3.10` for `python=3.10`.
            version = _expect_text(value)
            operator = "=" if version[:1].isdecimal() else ""
            specs.append(key + operator + version)

    # Only `conda env export` writes a prefix.
    declared = translate_conda_specs(specs, matrix, is_export="prefix" in document)
    _add_pip_lines(declared, pip_lines)
    variables = document.get("variables")
    if isinstance(variables, dict) and variables:
        declared.notes.append(
            "Its variables are not set in the image, so give them to `envbuild run -e`: "
            f"{', '.join(variables)}."
        )
    for key in sorted(document.keys() - _KNOWN_SECTIONS):
        declared.note_change("conda reads only the dependencies section, so these are ignored", key)
    return declared


def _add_pip_lines(declared: DeclaredDependencies, pip_lines: list[str]) -> None:
    """Add the lines of an ``environment.yml``'s ``pip:`` list to ``declared``.

    If that list gives a version for a package, the package's conda entry is removed. This matches
    conda, which runs pip last.
    """
    pinned_by_pip = set()
    for line in pip_lines:
        name = canonicalize_name(re.split(r"[^\w.-]", line)[0])
        declared.unmapped_conda_packages.pop(name, None)
        if _PINNED_REQUIREMENT.match(line):
            pinned_by_pip.add(name)
    conda_lines = []
    for line in declared.lines:
        name_in_line = re.split(r"[^\w-]", line)[0]
        if name_in_line not in pinned_by_pip:
            conda_lines.append(line)
    declared.lines = conda_lines + pip_lines


def _dependency_entries(dependencies: object) -> Iterator[tuple[str | None, object]]:
    """Yield each entry of ``dependencies`` as a key and a value.

    For example, ``- pip: [...]`` gives ``("pip", [...])``, and ``- numpy`` gives ``(None,
    "numpy")``.
    """
    for entry in _expect_list(dependencies, "dependencies"):
        if isinstance(entry, dict):
            for key, value in entry.items():
                yield key.lower(), value
        else:
            yield None, entry


def _expect_list(value: object, key: str) -> list[object]:
    # YAML's empty value arrives as an empty string.
    if value == "":
        return []
    if not isinstance(value, list):
        raise BadInputError(f"{key} must be a list, with a dash and a space before each package.")
    if len(value) > MAX_REQUIREMENTS:
        raise BadInputError(f"There are more requirements than the limit, {MAX_REQUIREMENTS}.")
    return [entry for entry in value if entry != ""]


def _expect_text(value: object) -> str:
    if not isinstance(value, str):
        raise BadInputError("A dependency must be one line of text, like `- numpy=1.26`.")
    return value
