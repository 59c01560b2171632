"""Multiply matrices with PaddlePaddle."""

from ..tolerances import float32_tolerance
from .shared_steps import report_result

MYPY = False
if MYPY:
    from typing import Any, Dict


def describe():
    # type: () -> Dict[str, Any]
    """Report whether PaddlePaddle was built without CUDA."""
    import paddle

    return {"cpu_only": not paddle.is_compiled_with_cuda()}


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check a matrix product followed by tanh, which is one of PaddlePaddle's own kernels."""
    import numpy
    import paddle

    from ..reference import check_close, matmul_problem

    left, right, product = matmul_problem()
    paddle.set_device(device)
    output = paddle.tanh(paddle.matmul(paddle.to_tensor(left), paddle.to_tensor(right)) / 64)
    expected = numpy.tanh(product / 64)
    error = check_close("the output", output.numpy(), expected, float32_tolerance(device))
    return report_result(device, output.place.is_gpu_place(), "float32 product", error)
