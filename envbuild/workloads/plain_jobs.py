"""The mandatory workloads for an image that has no NumPy, on an adapter that takes lists."""

from . import networks, plain, tolerances
from .workload_report import report

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict

    from .adapter import Adapter

    # It is given the name of the type in which to compute.
    Start = Callable[[str], Adapter]

NAMES = ("matmul", "conv", "half", "train")

_SMALL = " (small, without NumPy)"


def matmul(start, device):
    # type: (Start, str) -> Dict[str, Any]
    adapter, problem = start("float32"), plain.matmul_problem()
    spellings = [("the output", networks.product)] + adapter.other_products()
    outputs = [(name, adapter.forward(network, problem[:2])) for name, network in spellings]
    tolerance = tolerances.float32(device)
    error = max(plain.compare(name, output, problem[2], tolerance) for name, output in outputs)
    return report(adapter, "float32 product" + _SMALL, error)


def half(start, device):
    # type: (Start, str) -> Dict[str, Any]
    adapter, problem = start("float16"), plain.matmul_problem()
    output = adapter.forward_in_float16("float16 product", networks.product, problem[:2])
    error = plain.compare("the output", output, problem[2], tolerances.FLOAT16)
    return report(adapter, "float16 product" + _SMALL, error)


def conv(start, device):
    # type: (Start, str) -> Dict[str, Any]
    adapter, problem, answers = start("float32"), plain.conv_problem(), plain.conv_answers()
    results = adapter.backward(networks.same_conv, problem[:2], problem[2])
    names = ("the output", "the input's gradient", "the filters' gradient")
    cases = [(name, results[index], answers[index]) for index, name in enumerate(names)]
    for name, network in adapter.other_convolutions():
        cases.append((name, adapter.forward(network, problem[:2]), answers[0]))
    tolerance = tolerances.float32(device)
    error = max(plain.compare(name, got, answer, tolerance) for name, got, answer in cases)
    return report(adapter, "forward and backward" + _SMALL, error)


def train(start, device):
    # type: (Start, str) -> Dict[str, Any]
    adapter, problem = start("float32"), plain.training_problem()
    batches = [problem[:2]] * plain.STEPS
    losses = adapter.descend(networks.two_layer_loss, batches, problem[2:], plain.LEARNING_RATE)
    error = plain.compare("the loss", losses, plain.training_losses(), tolerances.float32(device))
    what = "loss %.2f to %.2f in %d steps" % (losses[0], losses[-1], len(losses))
    return report(adapter, what + _SMALL, error)
