"""Detect whether cuDNN computes a framework's convolutions."""

import ctypes
import functools
import os
import re
import tempfile

from .isolation import run_isolated

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, Optional

    from .isolation import Result

    # Runs a convolution on the GPU, and returns what ``Adapter.uses_cudnn`` returns.
    Convolve = Callable[[], Optional[bool]]

# A log line for a convolution in cuDNN's legacy API, or for running any graph in its graph API. The
# only graph that this check runs is a convolution.
_CONVOLUTION_CALL = re.compile(
    r"function cudnn(Convolution(BiasActivation)?Forward|BackendExecute)\w*\(\) called"
)


def detect_cudnn_use(convolve, time_limit):
    # type: (Convolve, float) -> Optional[bool]
    """Run ``convolve``, and return whether cuDNN computed the convolution.

    There are two sources of evidence: cuDNN's log, and the framework's own answer, which
    ``convolve`` returns. Return None if neither gives an answer, or if they disagree.

    The convolution runs in a separate process, so that a crash in the profiler or in cuDNN's
    logging cannot fail a workload.
    """
    with tempfile.NamedTemporaryFile() as log_file:
        job = functools.partial(_convolve_with_logging, convolve, log_file.name)
        result = run_isolated(job, time_limit)
        if result["status"] != "passed":
            return None
        with open(log_file.name, "rb") as log:
            is_logged = any(
                _CONVOLUTION_CALL.search(line.decode("ascii", "replace")) for line in log
            )

    framework_answer = result["facts"]["framework_answer"]  # type: Optional[bool]
    if not is_logged:
        # An empty log proves nothing, because cuDNN before 7.1 writes none.
        return framework_answer
    return None if framework_answer is False else True


def _convolve_with_logging(convolve, log_path):
    # type: (Convolve, str) -> Dict[str, Any]
    # CUDNN_LOGLEVEL_DBG is for cuDNN 9, and CUDNN_LOGINFO_DBG is for earlier releases.
    os.environ.update(CUDNN_LOGLEVEL_DBG="3", CUDNN_LOGINFO_DBG="1", CUDNN_LOGDEST_DBG=log_path)
    framework_answer = convolve()
    # A job's process ends without flushing the C library's buffers.
    ctypes.CDLL(None).fflush(None)
    return {"framework_answer": framework_answer}


def add_cudnn_verdict(result, cudnn_used):
    # type: (Result, Optional[bool]) -> Result
    """Record in a passed convolution workload's result whether cuDNN was used.

    If ``cudnn_used`` is False, the result becomes a failure. If it is None (unknown), the result
    still passes.
    """
    facts = dict(result["facts"], cudnn_used=cudnn_used)  # type: Dict[str, Any]
    if cudnn_used is False:
        detail = "cuDNN was not used: the framework convolved on the GPU with other kernels"
        return dict(result, status="failed", detail=detail, facts=facts)
    if cudnn_used:
        facts["summary"] += "; cuDNN was used"
    else:
        facts["summary"] += "; it is unknown whether cuDNN was used"
    return dict(result, facts=facts)
