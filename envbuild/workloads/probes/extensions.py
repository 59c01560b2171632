"""Check that a framework's compiled extensions load.

An extension is a library in another package that links to the framework, as torchvision's libraries
link to torch.
"""

import ctypes
import functools
import importlib
import os
import re

from ..isolation import run_isolated
from . import distributions, driver_stub, elf, loader, package_files

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Set

_LOAD_TIME_LIMIT = 60
_UNDEFINED_SYMBOL = re.compile(r"undefined symbol: (\S+)")


def find_extensions(module):
    # type: (Any) -> Dict[str, List[str]]
    """Find the libraries in other packages that link to a framework, and return them by package.

    ``module`` is the framework's ``NAME_smoke`` module.
    """
    if not getattr(module, "EXTENSIONS_LINK", None):
        return {}
    framework_library = re.compile(module.EXTENSIONS_LINK)
    owners = package_files.find_library_owners()

    # A package that contains one of the framework's libraries is a part of the framework.
    framework_packages = set()  # type: Set[str]
    for path, file_owners in owners.items():
        if framework_library.match(os.path.basename(path)):
            framework_packages.update(name for name, _ in file_owners)

    extensions = {}  # type: Dict[str, List[str]]
    for path, file_owners in sorted(owners.items()):
        packages = [name for name, _ in file_owners]
        if framework_packages.intersection(packages):
            continue
        # CUDA's own libraries are not extensions, but other packages of NVIDIA's may contain some.
        if distributions.is_nvidia_package(packages[0], starting_with="cu"):
            continue
        needed = elf.read_dynamic_entries(path)["needed"]
        if any(framework_library.match(soname) for soname in needed):
            extensions.setdefault(packages[0], []).append(path)
    return extensions


def check_extensions(module, framework):
    # type: (Any, str) -> Dict[str, Any]
    """Try to load each compiled extension of a framework, each in a separate process.

    Importing the extension's package would not be enough, because packages often hide the error
    when their extension fails to load.
    """
    extensions = find_extensions(module)
    if extensions:
        importlib.import_module(framework)
    dist_infos = {name: dist_info for name, _, dist_info in distributions.list_wheels()}
    packages = []
    for package, paths in sorted(extensions.items()):
        requirements = distributions.read_wheel_requirements(dist_infos.get(package, ""))
        packages.append(
            {
                "name": package,
                "wants": [text for name, text in requirements if name == framework],
                "files": [_check_extension(path, module.EXTENSIONS_CALL) for path in paths],
            }
        )
    return {"packages": packages}


def _check_extension(path, framework_symbol_pattern):
    # type: (str, str) -> Dict[str, Any]
    """Try to load an extension, and report the outcome under the key ``loads``.

    If loading fails on an undefined symbol that matches ``framework_symbol_pattern``, the framework
    should have provided that symbol. It is reported under the key ``lacks``.
    """
    result = run_isolated(functools.partial(_try_to_load, path), _LOAD_TIME_LIMIT)
    error = result.get("facts", {}).get("error")
    match = _UNDEFINED_SYMBOL.search(error or "")
    missing_symbol = None
    if match and re.match(framework_symbol_pattern, match.group(1)):
        missing_symbol = match.group(1)
    return {
        "file": os.path.basename(path),
        "loads": result["status"] == "passed" and error is None,
        "lacks": missing_symbol,
    }


def _try_to_load(path):
    # type: (str) -> Dict[str, Any]
    # Without the driver, the loader would give up before it looks for the framework's symbols.
    if not loader.find_library(driver_stub.DRIVER_SONAME):
        driver_stub.load_generated_stub([path])
    try:
        ctypes.CDLL(path)
    except OSError as error:
        return {"error": str(error)}
    return {}
