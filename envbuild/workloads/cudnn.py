"""Whether cuDNN does a framework's convolutions."""

import ctypes
import functools
import os
import re
import tempfile

from .isolation import isolated

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, Optional

    Witness = Callable[[], Optional[bool]]

# The older interface and the graph interface. Only a convolution is run, so no other graph is.
_CALL = re.compile(
    r"function cudnn(Convolution(BiasActivation)?Forward|BackendExecute)\w*\(\) called"
)


def observe(witness, time_limit):
    # type: (Witness, float) -> Optional[bool]
    """Whether cuDNN was used, or None if that was not seen.

    The witness convolves on the GPU and returns what the framework tells. It has a process of its
    own, so that neither a profiler nor cuDNN's logging can fail a workload.
    """
    with tempfile.NamedTemporaryFile() as log:
        result = isolated(functools.partial(_logged, witness, log.name), time_limit)
        if result["status"] != "passed":
            return None
        with open(log.name, "rb") as lines:
            logged = any(_CALL.search(line.decode("ascii", "replace")) for line in lines)
    told = result["facts"]["told"]  # type: Optional[bool]
    if logged:
        return None if told is False else True
    # A silent log proves nothing: cuDNN has had one only since 7.1.
    return told


def _logged(witness, path):
    # type: (Witness, str) -> Dict[str, Any]
    # The first switch is cuDNN 9's, and the second that of earlier releases.
    os.environ.update(CUDNN_LOGLEVEL_DBG="3", CUDNN_LOGINFO_DBG="1", CUDNN_LOGDEST_DBG=path)
    told = witness()
    # A job's process ends without flushing C's buffers.
    ctypes.CDLL(None).fflush(None)
    return {"told": told}


def judged(result, used):
    # type: (Dict[str, Any], Optional[bool]) -> Dict[str, Any]
    """A passed convolution's result, given whether cuDNN was used."""
    facts = dict(result["facts"], cudnn_used=used)  # type: Dict[str, Any]
    if used is False:
        detail = "cuDNN was not used: the framework convolved on the GPU with other kernels"
        return dict(result, status="failed", detail=detail, facts=facts)
    facts["summary"] += "; cuDNN was used" if used else "; whether cuDNN was used was not seen"
    return dict(result, facts=facts)
