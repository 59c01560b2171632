"""Run one workload. On a GPU, also locate any illegal memory access, and check for cuDNN use."""

import functools
import os
import re

from . import cudnn
from .isolation import REPORTED_OUTPUT_LENGTH, run_with_output, trim_output

MYPY = False
if MYPY:
    from typing import Any, Dict

    from .isolation import Result
    from .workload_lists import Workload

# The wording of the CUDA runtime, of the driver and of CuPy.
_ILLEGAL_ACCESS = re.compile(
    r"illegal memory access|CUDA_ERROR_ILLEGAL_ADDRESS|cudaErrorIllegalAddress"
)
_HEADING = "--- Run again with CUDA_LAUNCH_BLOCKING=1 after an illegal memory access: %s ---"


def run_workload(workload, device, time_limit):
    # type: (Workload, str, float) -> Result
    """Run a workload in its own process and return its result.

    On a GPU, a second run may follow. After an illegal memory access, the workload is repeated with
    CUDA_LAUNCH_BLOCKING=1 to locate the error. After the convolution workload passes, another
    convolution shows whether cuDNN is used. The time limit applies to each run separately.
    """
    full_result = run_with_output(functools.partial(workload, device), time_limit)
    result = trim_output(full_result)
    if device != "gpu":
        return result

    output = full_result["output"]
    if result["status"] == "failed" and _ILLEGAL_ACCESS.search(result["detail"] + output):
        # Kernels run asynchronously, so the first error may blame a later call that is correct.
        rerun = run_with_output(functools.partial(_run_blocking, workload, device), time_limit)
        outcome = rerun["status"]
        if "detail" in rerun:
            outcome += ", " + rerun["detail"]
        parts = (_excerpt_output(output), _HEADING % outcome, _excerpt_output(rerun["output"]))
        return dict(result, output="\n".join(part for part in parts if part))

    convolve = getattr(workload, "uses_cudnn", None)
    if result["status"] == "passed" and convolve:
        return cudnn.add_cudnn_verdict(result, cudnn.detect_cudnn_use(convolve, time_limit))
    return result


def _run_blocking(workload, device):
    # type: (Workload, str) -> Dict[str, Any]
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    return workload(device)


def _excerpt_output(output):
    # type: (str) -> str
    """Return the part of a job's output to show in the report, which is normally the end.

    If a long stack trace follows the "illegal memory access" error, return the text around that
    error instead.
    """
    error = _ILLEGAL_ACCESS.search(output)
    if error and not _ILLEGAL_ACCESS.search(output[-REPORTED_OUTPUT_LENGTH:]):
        output = output[: error.end() + REPORTED_OUTPUT_LENGTH // 2]
    return output[-REPORTED_OUTPUT_LENGTH:].rstrip()
