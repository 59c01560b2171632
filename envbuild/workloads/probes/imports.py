"""Import a package's modules, given its pip or conda name. For example, pillow imports PIL."""

import importlib
import re

from ..isolation import Skip
from . import conda_packages, distributions, elf

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Optional, Set

_PRIVATE_OR_AUXILIARY = re.compile(
    r"_|(tests?|docs?|examples?|benchmarks?|scripts?|setup|conftest)\b"
)
_MISSING_DRIVER = re.compile(
    r"lib(cuda|nvidia-[\w-]+|nvcuvid|nvoptix)\.so[.\d]*: cannot open shared object"
)
_MODULE_FILE = re.compile(
    r"(?P<folders>(?:[^\W\d]\w*/)*)"
    # lib*.so with no ABI tag is a plain library, which Python cannot import.
    r"(?!lib\w*\.so$)"
    r"(?P<module>[^\W\d]\w*)(?:\.py|(?:\.[\w-]+)?\.so)$"
)
# These packages import without the library that they wrap. Only the module named here loads it.
_WORKING_MODULES = {"mpi4py": "mpi4py.MPI"}


def import_package(package):
    # type: (str) -> Dict[str, Any]
    """Import a package's modules. Raise Skip if they fail only for lack of the NVIDIA driver.

    The programs of a conda package are checked too.
    """
    conda_records = conda_packages.find_conda_records(package)
    facts = conda_packages.check_conda_binaries(conda_records) if conda_records else {}
    name = distributions.normalise_name(package)
    modules = choose_modules_to_import(name, _list_package_files(name, conda_records))
    modules = [_WORKING_MODULES.get(module, module) for module in modules]
    missing_driver = None
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            missing_driver = _MISSING_DRIVER.search(repr(error))
            if not missing_driver:
                raise
    if missing_driver:
        raise Skip("it imports only where there is a driver: %s" % missing_driver.group())
    return dict(facts, modules=modules)


def _list_package_files(package, conda_records):
    # type: (str, List[Dict[str, Any]]) -> List[str]
    """Return the files of a wheel or a conda package, relative to site-packages."""
    # conda's own list comes first, since a conda package's RECORD is often wrong or missing.
    conda_files = []
    for record in conda_records:
        conda_files += [path.partition("site-packages/")[2] for path in record["files"]]
    if any(conda_files):
        return [elf.to_native_str(path.encode("utf-8")) for path in conda_files if path]
    for name, modules in distributions.list_unrecorded_packages():
        if name == package:
            return [module + "/__init__.py" for module in modules]
    for name, _, dist_info in distributions.list_wheels():
        if name == package:
            return [path for path, _size in distributions.read_wheel_files(dist_info)]
    if conda_records:
        return []
    raise ImportError("%s is not installed" % package)


def choose_modules_to_import(package, paths):
    # type: (str, List[str]) -> List[str]
    """Choose which modules to import to test a package, given the paths of its files.

    If a module has the same name as the package, choose only that module. Otherwise choose the
    package's outermost public modules, such as ``PIL`` for pillow.
    """
    all_paths = set(paths)
    outermost = set()
    in_namespaces = set()  # Modules in a folder that belongs to no regular package.
    for path in paths:
        match = _MODULE_FILE.match(path)
        if not match:
            continue
        parts = (match.group("folders") + match.group("module")).split("/")
        regular_package = _find_outermost_package(parts, all_paths)
        if regular_package:
            outermost.add(regular_package)
        elif len(parts) == 1:
            outermost.add(parts[0])
        else:
            in_namespaces.add(".".join(parts))

    candidates = outermost | in_namespaces
    same_name = [name for name in candidates if distributions.normalise_name(name) == package]
    private = [name for name in outermost if name.startswith("_")]
    return sorted(same_name or _only_public(outermost) or _only_public(in_namespaces) or private)


def _find_outermost_package(parts, all_paths):
    # type: (List[str], Set[str]) -> Optional[str]
    """Return the dotted name of the outermost folder in a module's path that has an __init__.py.

    ``parts`` is the module's path, split at each slash. Namespace packages have no __init__.py, so
    google/protobuf/text.py gives google.protobuf.
    """
    for depth in range(1, len(parts)):
        if "/".join(parts[:depth]) + "/__init__.py" in all_paths:
            return ".".join(parts[:depth])
    return None


def _only_public(modules):
    # type: (Set[str]) -> List[str]
    """Remove the modules that are private (``_name``), or are tests, docs, examples or the like."""
    return [
        module
        for module in modules
        if not any(_PRIVATE_OR_AUXILIARY.match(part) for part in module.split("."))
    ]
