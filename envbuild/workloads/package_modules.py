"""Find the workloads of the installed GPU packages, which ``packages/workloads.csv`` lists.

``envbuild.verification.package_info`` reads the same table, and describes its columns.
"""

import csv
import fnmatch
import importlib
import os
import sys

from .probes import distributions

MYPY = False
if MYPY:
    from typing import Any, Dict, List

_TABLE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "packages", "workloads.csv")


def load_package_module(name):
    # type: (str) -> Any
    """Import a package's workload module. This does not import the package itself."""
    # The package's name is that of the folder that it was copied to.
    package = __name__.rpartition(".")[0]
    return importlib.import_module("%s.packages.%s_smoke" % (package, name.replace("-", "_")))


def read_workload_table():
    # type: () -> Dict[str, Dict[str, str]]
    """Return the rows of the table by name."""
    with open(_TABLE) as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def list_installed_packages(has_framework):
    # type: (bool) -> List[str]
    """Return the names of the workloads to run when envbuild has not named any.

    The CUDA toolkit is tested only if there is nothing else to test.
    """
    installed = [name for name, _, _ in distributions.list_wheels()]
    installed += [record["name"] for record in distributions.read_conda_records(sys.prefix)]
    packages, toolkit = [], []  # type: List[str], List[str]
    for name, row in sorted(read_workload_table().items()):
        if not any(fnmatch.filter(installed, pattern) for pattern in row["distributions"].split()):
            continue
        if row["role"] == "toolkit":
            toolkit.append(name)
        elif row["role"] == "package" or not has_framework:
            packages.append(name)
    if packages or has_framework:
        return packages
    if "nvcc" not in toolkit and load_package_module("nvcc").find_release():
        toolkit.insert(0, "nvcc")
    return toolkit
