"""Grow one tree with XGBoost."""

import json

from .. import tolerances
from ..isolation import Skip
from .shared_steps import report_result

MYPY = False
if MYPY:
    from typing import Any, Dict


# With these settings, each leaf of the tree is the mean of its rows.
_PARAMETERS = {"tree_method": "hist", "max_depth": 3, "eta": 1, "lambda": 0, "base_score": 0}


def describe():
    # type: () -> Dict[str, Any]
    """Report whether XGBoost was built without CUDA."""
    import xgboost

    return {"cpu_only": not xgboost.build_info()["USE_CUDA"]}


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check that the tree predicts the mean of each group of rows."""
    import xgboost

    from ..reference import check_close
    from .problems import group_means_problem

    groups, values, means = group_means_problem()
    rows = xgboost.DMatrix(groups[:, None], label=values)
    parameters = dict(_PARAMETERS, device="cuda" if device == "gpu" else "cpu")
    booster = xgboost.train(parameters, rows, num_boost_round=1)
    # If XGBoost finds no GPU, it changes this setting and carries on.
    settings = json.loads(booster.save_config())["learner"]["generic_param"]
    if "device" not in settings:
        raise Skip("releases before 2.0 choose their device in another way")
    error = check_close("the prediction", booster.predict(rows), means[groups], tolerances.FLOAT32)
    return report_result(device, settings["device"].startswith("cuda"), "one tree", error)
