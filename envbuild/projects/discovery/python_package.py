"""Tell whether a folder is a Python package, and whether its own tool would install it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from envbuild.projects.discovery.file_names import read_text_or_nothing
from envbuild.projects.documents import parse_toml, prefix_errors
from envbuild.projects.pyproject.table_values import get_table
from envbuild.util.textfile import read_text

# These build backends fail unless a module has the project's name, or one of these settings exists.
_MODULE_SETTINGS_BY_BACKEND = {
    "poetry": (("poetry", "packages"), ("poetry", "include")),
    "hatchling": (("hatch", "build"),),
    "flit": (("flit", "module"), ("flit", "metadata")),
    "uv_build": (("uv", "build-backend"),),
}


# setuptools does not take a folder or a module with such a name for the project's code. See
# "Automatic discovery" in its user guide.
_NOT_PACKAGES = re.compile(
    r"[._].*|ci|bin|debian|docs?|documentation|manpages|news|newsfragments|changelog|tests?|"
    r"unit_tests?|examples?|scripts|tools|utils?|python|build|dist|venv|env|requirements|tasks|"
    r"fabfile|site_scons|benchmarks?|exercises?|htmlcov"
)
_NOT_MODULES = re.compile(
    r"[._].*|setup|conftest|tests?|examples?|build|toxfile|noxfile|pavement|dodo|tasks|fabfile|"
    r"[Ss][Cc]onstruct|conanfile|manage|benchmarks?|exercises?"
)


class PythonPackage(NamedTuple):
    """What the ``pyproject.toml``, ``setup.py`` and ``setup.cfg`` of a folder amount to."""

    manifest: Path | None
    """The file that declares the dependencies. None if those files only configure tools."""
    is_installed: bool = False
    """Whether the project itself is installed, and not only its dependencies."""
    uses_pixi: bool = False
    note: str | None = None
    """Why the project itself is not installed, if that may be a surprise."""


def inspect_python_package(folder: Path, files: Mapping[str, Path]) -> PythonPackage:
    """Read a folder's packaging files. ``files`` has its files by their names in lower case."""
    pyproject = files.get("pyproject.toml")
    document: dict[str, Any] = {}
    if pyproject:
        text = read_text(pyproject)
        with prefix_errors(pyproject):
            document = parse_toml(text)
    tools = get_table(document, "tool")
    if get_table(tools, "pixi"):
        # pixi installs the project only if it is listed as a dependency.
        return PythonPackage(pyproject, uses_pixi=True)

    script = files.get("setup.py")
    if script and not re.search(r"\bsetup\s*\(|setuptools|distutils", read_text_or_nothing(script)):
        script = None
    config = files.get("setup.cfg")
    if config and not re.search(r"(?m)^\[(options|metadata)\]", read_text_or_nothing(config)):
        config = None
    project = get_table(document, "project")
    poetry = get_table(tools, "poetry")
    is_workspace = bool(get_table(tools, "uv", "workspace"))
    if not (project or poetry or is_workspace):
        if script or (config and "build-system" in document):
            return PythonPackage(script or config, is_installed=True)
        return PythonPackage(config)

    declared = _read_package_switch(tools)
    has_build_files = bool(script or poetry or "build-system" in document)
    if declared is False or not (project or poetry) or not (declared or has_build_files):
        return PythonPackage(pyproject)
    name = str(project.get("name") or poetry.get("name") or "")
    if _lacks_module(folder, name, document):
        note = f"The project itself is not installed, because it has no module named {name}."
        return PythonPackage(pyproject, note=note)
    if not (script or config) and _is_refused_by_setuptools(folder, document):
        note = "The project itself is not installed, because it does not say which code to install."
        return PythonPackage(pyproject, note=note)
    # The script has the dependencies, unless the table lists them.
    is_static = "dependencies" in project or "dependencies" in poetry or not (script or config)
    return PythonPackage(pyproject if is_static else script or config, is_installed=True)


def _read_package_switch(tools: dict[str, Any]) -> bool | None:
    """Return the setting with which uv, Poetry or PDM is told whether to install the project."""
    for tool, key in (("uv", "package"), ("poetry", "package-mode"), ("pdm", "distribution")):
        value = get_table(tools, tool).get(key)
        if isinstance(value, bool):
            return value
    return None


def _lacks_module(folder: Path, name: str, document: dict[str, Any]) -> bool:
    """Return whether the build backend would find no code, as for ``poetry install --no-root``."""
    tools = get_table(document, "tool")
    default = "poetry" if get_table(tools, "poetry") else ""
    backend = str(get_table(document, "build-system").get("build-backend", default))
    module = re.sub(r"[-_. ]+", "_", name).lower()
    for prefix, settings in _MODULE_SETTINGS_BY_BACKEND.items():
        if not backend.startswith(prefix):
            continue
        if any(key in get_table(tools, tool) for tool, key in settings):
            return False
        present = {path.name.lower() for top in (folder, folder / "src") for path in top.glob("*")}
        return present.isdisjoint([module, f"{module}.py", name.partition(".")[0].lower()])
    return False


def _is_refused_by_setuptools(folder: Path, document: dict[str, Any]) -> bool:
    """Return whether setuptools would stop with "Multiple top-level packages discovered"."""
    tools = get_table(document, "tool")
    default = "poetry" if get_table(tools, "poetry") else "setuptools"
    backend = str(get_table(document, "build-system").get("build-backend", default))
    is_configured = get_table(tools, "setuptools").keys() & {
        "packages",
        "py-modules",
        "package-dir",
    }
    if not backend.startswith("setuptools") or is_configured or (folder / "src").is_dir():
        return False
    packages = [
        path
        for path in folder.iterdir()
        if path.name.isidentifier() and not _NOT_PACKAGES.fullmatch(path.name)
        # Folders of data that git ignores are not copied, so only folders with code count.
        if path.is_dir() and any(path.glob("*.py"))
    ]
    modules = [path for path in folder.glob("*.py") if not _NOT_MODULES.fullmatch(path.stem)]
    return len(packages or modules) > 1
