"""Provide the CUDA C++ kernel with which nvcc and NVRTC are tested, and check its results."""

from .. import tolerances
from ..reference_without_numpy import check_close
from .shared_steps import report_result

MYPY = False
if MYPY:
    from typing import Any, Dict, Sequence

THREADS = 128
SOURCE = """
extern "C" __global__ void roots(float* out) {
    out[threadIdx.x] = sqrtf(threadIdx.x) * 3.0f + 1.0f;
}
"""


def check_output(values, device, description):
    # type: (Sequence[float], str, str) -> Dict[str, Any]
    """Check the values that were copied back from the GPU, and return the workload's report."""
    expected = [index**0.5 * 3 + 1 for index in range(THREADS)]
    error = check_close("the output", list(values), expected, tolerances.FLOAT32)
    return report_result(device, True, description, error)
