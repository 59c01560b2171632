"""Run one of the kernels that vLLM compiles into its wheel. They have no CPU mode."""

from .. import tolerances
from .shared_steps import report_result

MYPY = False
if MYPY:
    from typing import Any, Dict


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check RMS normalisation in float16, which most language models use in every layer."""
    import torch
    from vllm._custom_ops import rms_norm

    from ..reference import check_close, random_array
    from . import problems

    rows = random_array(49, 16, 512).astype("float16")
    weight = random_array(50, 512).astype("float16")
    inputs = torch.tensor(rows, device="cuda")
    output = torch.zeros_like(inputs)
    rms_norm(output, inputs, torch.tensor(weight, device="cuda"), problems.EPSILON)
    expected = problems.rms_norm(rows) * weight
    error = check_close("the output", output.cpu(), expected, tolerances.FLOAT16)
    return report_result(device, output.is_cuda, "its RMS norm kernel", error)
