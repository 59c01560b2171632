"""Run small versions of the workloads matmul, conv, half and train in an image without NumPy.

These workloads need an ``Adapter`` that takes and returns nested lists instead of NumPy arrays.
"""

from . import networks, tolerances
from . import reference_without_numpy as reference
from .tolerances import float32_tolerance
from .workload_report import report_success

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict

    from .adapter import Adapter

    # Its argument is the type to compute in: "float32" or "float16".
    AdapterFactory = Callable[[str], Adapter]

WORKLOAD_NAMES = ("matmul", "conv", "half", "train")

_SUFFIX = " (small, without NumPy)"


def matmul(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Check a float32 matrix product, computed in each of the framework's common ways."""
    adapter = create_adapter("float32")
    left, right, expected = reference.matmul_problem()
    products = [("the output", networks.product)] + adapter.other_products()
    outputs = [(name, adapter.forward(network, (left, right))) for name, network in products]
    tolerance = float32_tolerance(device)
    errors = [reference.check_close(name, output, expected, tolerance) for name, output in outputs]
    return report_success(adapter, "float32 product" + _SUFFIX, max(errors))


def half(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Check a float16 matrix product."""
    adapter = create_adapter("float16")
    left, right, expected = reference.matmul_problem()
    output = adapter.forward_in_float16("float16 product", networks.product, (left, right))
    error = reference.check_close("the output", output, expected, tolerances.FLOAT16)
    return report_success(adapter, "float16 product" + _SUFFIX, error)


def conv(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Check a two-dimensional convolution and its gradients."""
    adapter = create_adapter("float32")
    images, filters, output_gradient = reference.conv_problem()
    answers = reference.conv_answers()
    results = adapter.backward(networks.same_conv, (images, filters), output_gradient)
    cases = [
        ("the output", results[0], answers[0]),
        ("the input's gradient", results[1], answers[1]),
        ("the filters' gradient", results[2], answers[2]),
    ]
    for name, network in adapter.other_convolutions():
        cases.append((name, adapter.forward(network, (images, filters)), answers[0]))
    tolerance = float32_tolerance(device)
    errors = [
        reference.check_close(name, result, answer, tolerance) for name, result, answer in cases
    ]
    return report_success(adapter, "forward and backward" + _SUFFIX, max(errors))


def train(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Train a two-layer network, and check its loss at every step."""
    adapter = create_adapter("float32")
    inputs, targets, weights1, weights2 = reference.training_problem()
    batches = [(inputs, targets)] * reference.STEPS
    weights = (weights1, weights2)
    losses = adapter.train(networks.two_layer_loss, batches, weights, reference.LEARNING_RATE)
    expected = reference.training_losses()
    error = reference.check_close("the loss", losses, expected, float32_tolerance(device))
    description = "loss %.2f to %.2f in %d steps" % (losses[0], losses[-1], len(losses))
    return report_success(adapter, description + _SUFFIX, error)
