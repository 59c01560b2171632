"""Running one workload, and then whatever its result on a GPU calls for."""

import functools
import os
import re

from . import cudnn
from .isolation import OUTPUT_SHOWN, abridged, recorded

MYPY = False
if MYPY:
    from typing import Any, Dict

    from .adapter import Workload

# As the runtime, the driver and CuPy word it.
_ILLEGAL = re.compile(r"illegal memory access|CUDA_ERROR_ILLEGAL_ADDRESS|cudaErrorIllegalAddress")
_HEADING = "--- Run again with CUDA_LAUNCH_BLOCKING=1 after an illegal memory access: %s ---"


def run(workload, device, time_limit):
    # type: (Workload, str, float) -> Dict[str, Any]
    """The workload's result, as ``isolated`` gives it. A second run has the same time limit."""
    first = recorded(functools.partial(workload, device), time_limit)
    result = abridged(first)
    if device != "gpu":
        return result
    if first["status"] == "failed" and _ILLEGAL.search(first["detail"] + first["output"]):
        # Kernels run in the background, so the first error may blame a later, innocent call.
        again = recorded(functools.partial(_blocking, workload, device), time_limit)
        ending = again["status"] + (", " + again["detail"] if "detail" in again else "")
        parts = (_excerpt(first["output"]), _HEADING % ending, _excerpt(again["output"]))
        return dict(result, output="\n".join(part for part in parts if part))
    witness = getattr(workload, "uses_cudnn", None)
    if first["status"] == "passed" and witness:
        return cudnn.judged(result, cudnn.observe(witness, time_limit))
    return result


def _blocking(workload, device):
    # type: (Workload, str) -> Dict[str, Any]
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    return workload(device)


def _excerpt(output):
    # type: (str) -> str
    """The output's end, or the part around the error where a native stack has pushed that out."""
    found = _ILLEGAL.search(output)
    end = len(output)
    if found and not _ILLEGAL.search(output[-OUTPUT_SHOWN:]):
        end = found.end() + OUTPUT_SHOWN // 2
    return output[:end][-OUTPUT_SHOWN:].rstrip()
