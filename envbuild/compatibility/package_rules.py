"""Judge a release of a GPU package from the compatibility matrix alone, with no network."""

from envbuild.compatibility.package_limits import judge_limits
from envbuild.matrix.tables import Matrix
from envbuild.model.target import Machine
from envbuild.model.verdict import Verdict


def judge_release(
    distribution: str, version: str, machine: Machine, matrix: Matrix, cuda: str | None = None
) -> Verdict:
    """Check that a release runs on a machine, as far as the matrix can tell.

    ``cuda`` is the image's CUDA series, if it is known. A release without a row is checked only
    against its package's limits, so no problem does not mean that it runs.
    """
    return judge_limits(distribution, version, machine, cuda, matrix)
