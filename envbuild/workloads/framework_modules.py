"""Find and load the workload module of each framework: ``frameworks/NAME_smoke.py``."""

import importlib
import os

from .probes import distributions

MYPY = False
if MYPY:
    from typing import Any, List

_FILE_SUFFIX = "_smoke.py"


def load_framework_module(name):
    # type: (str) -> Any
    """Import a framework's workload module. This does not import the framework itself."""
    # The package's name is that of the folder that it was copied to.
    package = __name__.rpartition(".")[0]
    return importlib.import_module("%s.frameworks.%s_smoke" % (package, name))


def list_installed_frameworks():
    # type: () -> List[str]
    """Return the sorted names of the installed frameworks that have a workload module."""
    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "frameworks")
    files = [file for file in os.listdir(folder) if file.endswith(_FILE_SUFFIX)]
    names = [file[: -len(_FILE_SUFFIX)] for file in files]
    return sorted(name for name in names if _is_installed(name))


def _is_installed(name):
    # type: (str) -> bool
    module = load_framework_module(name)
    # A framework that is not a Python package, such as MATLAB, has its own way to be found.
    if hasattr(module, "locate"):
        return bool(module.locate())
    return bool(distributions.find_on_import_path(name + "/__init__.py"))
