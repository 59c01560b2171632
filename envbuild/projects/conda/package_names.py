"""Map the name of a conda package to the name of the same project on the Python index (PyPI).

The same name can mean different projects in the two places, as ``boost`` and ``hmmer`` do. A name
is therefore never guessed. It is looked up in ``matrices/names.csv``, and then in
``matrices/conda-pypi.csv``, which comes from the conda-pypi project (MIT).
"""

import csv
from collections.abc import Sequence
from functools import cache

from packaging.utils import canonicalize_name

from envbuild.compatibility.other_hardware import NEVER_MARKER
from envbuild.compatibility.requested_frameworks import find_owning_framework
from envbuild.matrix.tables import Matrix
from envbuild.util.errors import BadInputError
from envbuild.util.resources import data_path


def find_index_name(conda_name: str, matrix: Matrix) -> str | None:
    """Return a conda package's name on the Python index, or None if no table has it."""
    conda_name = canonicalize_name(conda_name)
    row = matrix.find_naming(conda_name)
    # A row that matches only by a wildcard, such as lib*, does not decide.
    if row and conda_name in row.packages.split():
        if row.kind in ("renamed", "stub"):
            return row.becomes
        return conda_name if row.kind == "python" else None
    if find_owning_framework(conda_name, matrix):
        return conda_name
    return _read_conda_pypi_table().get(conda_name)


def find_conda_names(index_name: str, matrix: Matrix) -> list[str]:
    """Return the names that a package on the Python index may have in conda's channels."""
    names = [name for name, index in _read_conda_pypi_table().items() if index == index_name]
    for row in matrix.names:
        if row.kind == "renamed" and row.becomes == index_name:
            names += row.packages.split()
    if find_index_name(index_name, matrix) == index_name:
        names.insert(0, index_name)
    # The tables have normalised names, but for conda pytorch_scatter is not pytorch-scatter.
    spellings = [spelling for name in names for spelling in (name, name.replace("-", "_"))]
    return list(dict.fromkeys(spellings))


def is_on_both_ecosystems(index_name: str, matrix: Matrix) -> bool:
    """Return whether a package on the Python index is known to exist as a conda package too."""
    return bool(find_conda_names(index_name, matrix))


def unmapped_packages_error(names: Sequence[str], how_to_keep: str) -> BadInputError:
    """Return the error for packages in ``pip freeze`` output that only conda is known to have.

    ``how_to_keep`` is a phrase for the hint, such as "write only its name". It says how to edit
    the file so that the package is taken from the Python index.
    """
    return BadInputError(
        "conda built these packages, and envbuild cannot tell that they are the same projects on "
        f"the Python index: {', '.join(names)}.",
        f"If the index has the same project, {how_to_keep}, or add --override {names[0]}\n"
        f"To leave one out, add --override '{names[0]}; {NEVER_MARKER}'\n"
        "It can then come from conda, with --conda.",
    )


@cache
def _read_conda_pypi_table() -> dict[str, str]:
    with data_path("matrices/conda-pypi.csv").open(encoding="utf-8") as file:
        # The index column is empty where both names are the same.
        return {row["conda"]: row["index"] or row["conda"] for row in csv.DictReader(file)}
