"""Quantise a matrix to 4 bits with bitsandbytes, and restore it."""

from .. import tolerances
from ..isolation import Skip
from .shared_steps import report_result

MYPY = False
if MYPY:
    from typing import Any, Dict


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check that values which NF4 can represent exactly come back unchanged."""
    import bitsandbytes
    import numpy
    import torch

    from ..reference import check_close, random_array

    if device == "cpu" and "cpu" not in getattr(bitsandbytes, "supported_torch_devices", ()):
        raise Skip("this release has no 4-bit quantisation on the CPU")
    # Each row is one block, with its own scale. NF4 has exact codes for -1, 0 and 1.
    signs = numpy.round(numpy.tanh(random_array(46, 64, 64)))
    expected = signs * numpy.arange(1, 65, dtype="float32")[:, None]
    matrix = torch.tensor(expected, device="cuda" if device == "gpu" else "cpu")
    packed, state = bitsandbytes.functional.quantize_4bit(matrix, blocksize=64, quant_type="nf4")
    restored = bitsandbytes.functional.dequantize_4bit(packed, state, quant_type="nf4")
    error = check_close("the restored matrix", restored.cpu(), expected, tolerances.FLOAT32)
    return report_result(device, restored.is_cuda, "4-bit quantisation", error)
