"""Group a table with cuDF, which has no CPU mode."""

from .. import tolerances
from .shared_steps import report_result

MYPY = False
if MYPY:
    from typing import Any, Dict


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check the mean of each group of rows."""
    import cudf

    from ..reference import check_close
    from .problems import group_means_problem

    groups, values, expected = group_means_problem()
    table = cudf.DataFrame({"group": groups, "value": values})
    means = table.groupby("group", sort=True)["value"].mean()
    error = check_close("the result", means.to_numpy(), expected, tolerances.FLOAT32)
    return report_result(device, isinstance(means, cudf.Series), "group means", error)
