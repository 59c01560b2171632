"""Work out what a source package needs to be built and to run, without running its code."""

import re
import sys
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from envbuild.matrix.schema import matches_patterns
from envbuild.matrix.tables import Matrix
from envbuild.model.lock import CudaNeed
from envbuild.projects.metadata.requirement_lists import parse_requirements
from envbuild.projects.metadata.setup_py import SetupScript
from envbuild.projects.metadata.source_files import SourceFiles, has_compiled_code
from envbuild.projects.metadata.source_metadata import read_build_system, read_source_metadata
from envbuild.util.errors import BadInputError

# Scripts from before pyproject.toml import their build tools without declaring them.
_BUILD_TOOLS_BY_MODULE = {
    "Cython": ("cython<3; python_version<'3.12'", "cython"),
    "skbuild": ("scikit-build", "cmake", "ninja"),
    **{name: (name,) for name in ("numpy", "pybind11", "cffi", "packaging", "psutil", "six")},
    **{name: (name,) for name in ("requests", "setuptools_scm", "cmake", "ninja")},
}
_PACKAGE_BY_MODULE = {
    "yaml": "pyyaml",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "git": "gitpython",
}
# Later releases removed parts of pkg_resources, and setup.cfg spellings, that old scripts use.
_SETUPTOOLS_FOR_OLD_SCRIPTS = ("setuptools<70; python_version<'3.13'", "setuptools<80")
# Each pattern matches build script code that fails on newer Pythons. Its value is the range of
# Pythons on which that code works.
_PYTHON_CAP_BY_PATTERN = {
    r"(?m)^import imp$|SafeConfigParser|\.readfp\(|use_2to3": "<3.12",
    r"exec\([\s\S]{0,300}return locals\(\)\[": "<3.13",
}
_MENTIONS_CUDA = re.compile(r"(?i)nvcc|\bcuda\b|cuda_(home|path)|\.cu\b")

# By convention, a command inside an if() is indented.
_ALWAYS_ENABLES_CUDA = re.compile(r"(?m)^(?i:project)\s*\([^)]*\sCUDA[\s)]")
_BUILD_SCRIPTS = ("setup.py", "CMakeLists.txt")


class NoBuildScriptError(BadInputError):
    """A source package has neither a ``setup.py`` nor a ``pyproject.toml``."""


class SourceDescription(NamedTuple):
    """The metadata and build needs of a source package, as read from its files."""

    name: str | None
    version: str | None
    requires_python: str
    requirements: tuple[str, ...]
    build_requirements: tuple[str, ...]
    cuda: CudaNeed | None
    """Whether the build compiles CUDA code: ``required``, ``optional``, or None for never."""
    has_compiled_code: bool
    script_imports: tuple[str, ...]
    """The third-party packages that ``setup.py`` imports, as guessed from the module names.

    For example, ``import yaml`` gives ``pyyaml``. Well-known build tools are listed in
    ``build_requirements`` instead.
    """
    has_setup_py: bool
    cuda_libraries: tuple[str, ...] = ()
    """The CUDA libraries that its build scripts name, such as ``libcublas``."""


def describe_source(files: SourceFiles, matrix: Matrix) -> SourceDescription:
    """Read a source package's metadata and build needs from its files.

    On failure, raise ``BadInputError``. Its message is written to follow "cannot be built:".
    """
    if "setup.py" not in files and "pyproject.toml" not in files:
        raise NoBuildScriptError("it has neither a setup.py nor a pyproject.toml")
    script = SetupScript(files.get("setup.py", ""))
    metadata = read_source_metadata(files, matrix, script)
    cuda = _detect_cuda(files, script)
    tool_lines = [
        *_backend_requirements(files),
        *(metadata.setup_requires or ()),
        *_imported_build_tools(script, matrix, compiles_cuda=cuda is not None),
    ]
    # The package is built against the lock's own NumPy, so it needs no older one.
    tools = parse_requirements(
        re.sub(r"^oldest.supported.numpy.*", "numpy", line) for line in tool_lines
    )
    # An extension runs only with the framework that it was built against.
    frameworks = [t.name for t in tools if matrix.framework_named(t.name) and not t.marker]
    requirements = parse_requirements([*(metadata.requirements or ()), *frameworks])
    return SourceDescription(
        name=_normalise_name(metadata.name),
        version=normalise_version(metadata.version),
        requires_python=_supported_pythons(metadata.requires_python, files),
        requirements=tuple(dict.fromkeys(str(requirement) for requirement in requirements)),
        build_requirements=tuple(dict.fromkeys(str(tool) for tool in tools if not tool.url)),
        cuda=cuda,
        has_compiled_code=has_compiled_code(files),
        script_imports=_other_imported_packages(script, files),
        has_setup_py="setup.py" in files,
        cuda_libraries=_find_cuda_libraries(files, matrix) if cuda else (),
    )


def normalise_version(text: str | None) -> str | None:
    """Return a version in its PEP 440 form, or None if the text is not a version."""
    try:
        return str(Version(text or ""))
    except InvalidVersion:
        return None


def _normalise_name(text: str | None) -> str | None:
    try:
        return canonicalize_name((text or "").replace(" ", "-"), validate=True)
    except InvalidName:
        return None


def _supported_pythons(requires_python: str | None, files: SourceFiles) -> str:
    """Return the declared Python range, narrowed if ``setup.py`` uses a removed Python feature."""
    code = files.get("setup.py", "") + files.get("versioneer.py", "")
    caps = ",".join(cap for regex, cap in _PYTHON_CAP_BY_PATTERN.items() if re.search(regex, code))
    try:
        return str(SpecifierSet(requires_python or "") & caps)
    except InvalidSpecifier:
        return caps


def _backend_requirements(files: SourceFiles) -> list[str]:
    """Return the requirements of the build backend, including those that it does not declare."""
    code = files.get("setup.py", "")
    build_system = read_build_system(files)
    requirements = list(build_system.requirements)
    if not build_system.has_backend:
        requirements.append("setuptools")
    names = {requirement.name for requirement in parse_requirements(requirements)}
    if "setuptools" in names:
        requirements.append("wheel")
    is_modern = build_system.requirements or build_system.has_project_table
    if "pkg_resources" in code or not is_modern:
        requirements += _SETUPTOOLS_FOR_OLD_SCRIPTS
    if "scikit-build-core" in names:
        # This backend asks for its tools only when it runs.
        requirements += ["cmake", "ninja"]
    if "use_2to3" in code:
        requirements.append("setuptools<58")
    return requirements


def _imported_build_tools(script: SetupScript, matrix: Matrix, *, compiles_cuda: bool) -> list[str]:
    """Return the requirements for the known build tools and frameworks that a script imports."""
    frameworks = matrix.frameworks.values()
    package_by_module = {framework.module: framework.name for framework in frameworks}
    for framework in frameworks:
        package_by_module |= {name: name for name in framework.companions}
    tools: list[str] = []
    for module, is_in_function in sorted(script.required_imports()):
        tools += _BUILD_TOOLS_BY_MODULE.get(module, ())
        if module in package_by_module and (compiles_cuda or not is_in_function):
            tools.append(package_by_module[module])
    return tools


def _other_imported_packages(script: SetupScript, files: SourceFiles) -> tuple[str, ...]:
    modules = {item.module for item in script.required_imports() if not item.is_in_function}
    own_modules = {re.split(r"[/.]", path.removeprefix("src/"))[0] for path in files}
    modules -= {
        *own_modules,
        *_BUILD_TOOLS_BY_MODULE,
        *sys.stdlib_module_names,
        "setuptools",
        "pip",
    }
    packages = {_PACKAGE_BY_MODULE.get(module) or canonicalize_name(module) for module in modules}
    return tuple(sorted(packages))


def _detect_cuda(files: SourceFiles, script: SetupScript) -> CudaNeed | None:
    """Return whether compiling CUDA code is ``required``, ``optional`` or not done (None).

    A ``.cu`` file alone is not enough: the build script must also mention CUDA.
    """
    if not any(path.endswith(".cu") for path in files):
        return None
    code = re.sub(r"(?m)^\s*#.*", "", files.get("setup.py", ""))
    if "CUDAExtension" in code:
        return "optional" if script.is_opt_in("CUDAExtension") else "required"
    cmake = re.sub(r"#.*", "", files.get("CMakeLists.txt", ""))
    if _ALWAYS_ENABLES_CUDA.search(cmake):
        return "required"
    if _MENTIONS_CUDA.search(code + files.get("CMakeLists.txt", "")):
        return "optional"
    return None


def _find_cuda_libraries(files: SourceFiles, matrix: Matrix) -> tuple[str, ...]:
    """Return the libraries named in the build scripts, as in ``CUDA::cublas`` or ``-lcufft``."""
    scripts = [text for path, text in files.items() if path.endswith(_BUILD_SCRIPTS)]
    pattern = r"(?i)(?:\b|_|-l|\blib)((?:cu|nv|npp)[a-z]*)"
    words = {f"lib{word.lower()}" for text in scripts for word in re.findall(pattern, text)}
    libraries = set()
    for row in matrix.cuda_wheels:
        if row.extra and any(matches_patterns(word, row.libraries.lower()) for word in words):
            libraries.add(row.libraries.split()[0])
    return tuple(sorted(libraries))
