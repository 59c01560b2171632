"""Which project on the Python index, if any, is the same as a conda package.

The two are separate namespaces: the index's ``boost`` and ``hmmer`` are not conda's. So a name
crosses only by a table: ``matrices/names.csv``, and then ``matrices/conda-pypi.csv``, which comes
from the conda-pypi project (MIT).
"""

import csv
from collections.abc import Sequence
from functools import cache

from envbuild.compatibility.requested_frameworks import owner
from envbuild.compatibility.smallest_change import NEVER
from envbuild.matrix.tables import GLOBAL
from envbuild.util.errors import BadInputError
from envbuild.util.resources import data_path


def index_name_of(conda_name: str) -> str | None:
    """Return the package's name on the Python index, or None if no table gives one."""
    row = GLOBAL.naming(conda_name)
    if row and conda_name in row.packages.split():
        if row.kind in ("renamed", "stub"):
            return row.becomes
        return conda_name if row.kind == "python" else None
    return conda_name if owner(conda_name) else _published_names().get(conda_name)


def is_on_both(index_name: str) -> bool:
    """Whether a table gives this as the index's name for some conda package."""
    if index_name_of(index_name) == index_name or index_name in _published_names().values():
        return True
    return any(row.becomes == index_name for row in GLOBAL.names)


def unknown_packages_error(names: Sequence[str], how_to_keep: str) -> BadInputError:
    """Return the refusal of packages that are in no table. ``how_to_keep`` ends a sentence."""
    return BadInputError(
        "envbuild installs conda packages from the Python index, and cannot tell that these are "
        f"the same projects there: {', '.join(names)}.",
        f"If the index has the same project, {how_to_keep}, or add --override {names[0]}\n"
        f"To leave one out, add --override '{names[0]}; {NEVER}'\n"
        "A program or C library can then come from Debian, with --apt.",
    )


@cache
def _published_names() -> dict[str, str]:
    with data_path("matrices/conda-pypi.csv").open(encoding="utf-8") as file:
        return {row["conda"]: row["index"] or row["conda"] for row in csv.DictReader(file)}
