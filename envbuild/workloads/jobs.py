"""Define the workloads that all frameworks share. Each public function is a workload of that name.

A workload takes a function that creates the framework's adapter, and the device: "cpu" or "gpu". It
returns a dictionary of facts for its report, or raises an error. A "problem" is a sequence of input
arrays, followed by the expected output.
"""

import functools
import re
import sys

from . import collective, networks, real_world_problems, reference, tolerances
from .isolation import Skip, run_isolated
from .tolerances import WrongResult, float32_tolerance
from .workload_report import report_success

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, Sequence

    from .adapter import Adapter, NamedNetworks, Network

    AdapterFactory = Callable[[], Adapter]

_OUT_OF_MEMORY = re.compile(
    r"(?i)out.of.memory|lack of memory|MemoryError|resource.?exhausted|ALLOC_FAILED|bad_alloc"
    r"|(failed to|can't|unable to) allocate"
)
_ATTEMPT_TIME_LIMIT = 300
_FIRST_BATCH_ON_GPU = 128
# Small, because running out of main memory may make the kernel kill other programs.
_FIRST_BATCH_ON_CPU = 8

allreduce = collective.allreduce


def matmul(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Check a float32 matrix product, computed in each of the framework's common ways."""
    adapter = create_adapter()
    products = [("the output", networks.product)] + adapter.other_products()
    error = _check_networks(adapter, products, reference.matmul_problem())
    return report_success(adapter, "float32 product", error)


def elementwise(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Check the framework's elementwise operations and reductions."""
    adapter = create_adapter()
    problems = reference.elementwise_problems()
    operations = adapter.elementwise()
    errors = []
    for name in sorted(operations):
        inputs, expected = problems[name][:-1], problems[name][-1]
        output = adapter.forward(networks.from_operation(operations[name]), inputs)
        # Some frameworks return a scalar as an array of one element. TF32 affects only products.
        errors.append(reference.check_close(name, output.squeeze(), expected, tolerances.FLOAT32))
    return report_success(adapter, ", ".join(sorted(operations)), max(errors))


def half(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Check a float16 matrix product."""
    problem = reference.matmul_problem("float16")
    return _run_forward(create_adapter(), "float16 product", networks.product, problem)


def unet(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Check the first layer of U-Net, a network for image segmentation, on large images."""
    adapter = create_adapter()
    problem = real_world_problems.unet_problem()
    return _run_forward(adapter, "U-Net's first layer", networks.unet, problem)


def conv3d(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Check a three-dimensional convolution in float16."""
    problem = real_world_problems.conv3d_problem()
    return _run_forward(create_adapter(), "float16 3-D convolution", networks.valid_conv, problem)


def conv(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Check a two-dimensional convolution, and its gradients if the framework computes them."""
    adapter = create_adapter()
    images, filters, output_gradient = reference.conv_problem()
    problem = (images, filters, reference.conv_answers()[0])
    if adapter.has_gradients:
        description = "forward and backward"
        results = adapter.backward(networks.same_conv, (images, filters), output_gradient)
        error = reference.check_conv(results, float32_tolerance(device))
    else:
        description = "forward"
        error = _check_networks(adapter, [("the output", networks.same_conv)], problem)
    other_error = _check_networks(adapter, adapter.other_convolutions(), problem)
    return report_success(adapter, description, max(error, other_error))


def train(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Train a two-layer network, and check its loss at every step."""
    adapter = create_adapter()
    inputs, targets, weights1, weights2 = reference.training_problem()
    batches = [(inputs, targets)] * reference.STEPS
    weights = (weights1, weights2)
    losses = adapter.train(networks.two_layer_loss, batches, weights, reference.LEARNING_RATE)
    description, error = reference.check_training(losses, float32_tolerance(device))
    return report_success(adapter, description, error)


def lenet(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Train LeNet, a small convolutional network, for a few steps, and check its losses.

    If the framework cannot compute gradients, only run LeNet forward and check its output.
    """
    adapter = create_adapter()
    batches, weights = real_world_problems.lenet_problem()
    tolerance = tolerances.GPU_5X5 if device == "gpu" else tolerances.FLOAT32
    if not adapter.has_gradients:
        images, _ = batches[0]
        scores = adapter.forward(networks.lenet, [images] + weights)
        expected_scores = real_world_problems.lenet_layers(images, weights)[-1]
        error = reference.check_close("the output", scores, expected_scores, tolerance)
        return report_success(adapter, "a batch of %d, forward" % len(images), error)

    learning_rate = real_world_problems.LENET_LEARNING_RATE
    losses = adapter.train(networks.lenet_loss, batches, weights, learning_rate)
    expected_losses = real_world_problems.lenet_losses(batches, weights)
    description, error = reference.check_losses(losses, expected_losses, tolerance)
    return report_success(adapter, description, error)


def keras(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Run and train a two-layer network through Keras, and check its output and its losses."""
    adapter = create_adapter()
    tolerance = float32_tolerance(device)
    library = adapter.keras()
    inputs, targets, weights1, weights2 = reference.training_problem()
    version = getattr(library, "__version__", "")
    no_bias = {"bias": False} if version.startswith("1.") else {"use_bias": False}
    input_width, hidden_width = weights1.shape
    layers = [
        library.layers.Dense(
            hidden_width, activation="tanh", input_shape=(input_width,), **no_bias
        ),
        library.layers.Dense(weights2.shape[1], **no_bias),
    ]
    model = library.models.Sequential(layers)
    model.set_weights([weights1, weights2])

    output = adapter.predict(model, inputs)
    expected = reference.two_layer_output(inputs, weights1, weights2)
    reference.check_close("the output", output, expected, tolerance)

    model.compile(library.optimizers.SGD(reference.LEARNING_RATE), "mse")
    # These are passed by position, because their names differ between releases of Keras.
    batch_size, epochs, verbosity = len(inputs), reference.STEPS, 0
    losses = model.fit(inputs, targets, batch_size, epochs, verbosity).history["loss"]
    description, error = reference.check_training(losses, tolerance)
    label = ("Keras " + version).strip()
    return report_success(adapter, "%s, %s" % (label, description), error)


def batchnorm(create_adapter, device):
    # type: (AdapterFactory, str) -> Dict[str, Any]
    """Check batch normalisation of large images, with the largest batch that fits in memory."""
    first_size = _FIRST_BATCH_ON_GPU if device == "gpu" else _FIRST_BATCH_ON_CPU
    return _halve_until_it_fits(functools.partial(_check_batch_norm, create_adapter), first_size)


def _check_batch_norm(create_adapter, batch_size):
    # type: (AdapterFactory, int) -> Dict[str, Any]
    adapter = create_adapter()
    arrays = real_world_problems.batch_norm_problem(batch_size)
    output = adapter.forward(networks.batch_norm, arrays)
    if len(output) != batch_size:
        raise WrongResult("the output has %d images, not %d" % (len(output), batch_size))
    images, statistics = arrays[0], arrays[1:]
    errors = []
    # One image at a time, because the whole batch takes gigabytes in float64.
    for index, image in enumerate(images):
        expected = real_world_problems.batch_norm_answer(image, statistics)
        errors.append(
            reference.check_close("the output", output[index], expected, tolerances.FLOAT32)
        )
    return report_success(adapter, "a batch of %d" % batch_size, max(errors))


def _halve_until_it_fits(attempt, first_size):
    # type: (Callable[[int], Dict[str, Any]], int) -> Dict[str, Any]
    """Call ``attempt`` with a batch size, and halve that size each time that memory runs out.

    Each attempt runs in a new process, because Linux may kill a process that runs out of memory,
    and because some frameworks do not recover from a failed allocation.
    """
    batch_size = first_size
    while True:
        result = run_isolated(functools.partial(attempt, batch_size), _ATTEMPT_TIME_LIMIT)
        if result["status"] == "skipped":
            raise Skip(result["detail"])
        if result["status"] == "passed":
            summary = result["facts"]["summary"]
            if batch_size < first_size:
                summary += "; memory ran out at %d" % (2 * batch_size)
            return dict(result["facts"], batch=batch_size, summary=summary)

        reason = result["detail"]
        # If the process died without an exception, the reason is only in its output.
        if reason.startswith("the process"):
            reason += result["output"]
        if not _OUT_OF_MEMORY.search(reason):
            sys.stderr.write(result["output"].encode("ascii", "replace").decode("ascii"))
            raise RuntimeError(result["detail"])
        if batch_size == 1:
            raise MemoryError("not even one image fits: " + result["detail"])
        batch_size //= 2


def _run_forward(adapter, description, network, problem):
    # type: (Adapter, str, Network, Sequence[Any]) -> Dict[str, Any]
    """Run a network, check its output, and return the facts for the workload's report.

    ``problem`` has the input arrays, followed by the expected output.
    """
    inputs = problem[:-1]
    if inputs[0].dtype == "float16":
        output = adapter.forward_in_float16(description, network, inputs)
    else:
        output = adapter.forward(network, inputs)
    error = _check_output(adapter, "the output", output, problem)
    return report_success(adapter, description, error)


def _check_networks(adapter, named_networks, problem):
    # type: (Adapter, NamedNetworks, Sequence[Any]) -> float
    """Run several networks that should give the same output, and return the largest relative error.

    ``named_networks`` has (name, network) pairs. ``problem`` has the input arrays, followed by the
    expected output.
    """
    largest_error = 0.0
    for name, network in named_networks:
        output = adapter.forward(network, problem[:-1])
        largest_error = max(largest_error, _check_output(adapter, name, output, problem))
    return largest_error


def _check_output(adapter, name, output, problem):
    # type: (Adapter, str, Any, Sequence[Any]) -> float
    """Compare an output's dtype and values with the expected ones, and return its relative error.

    ``problem`` has the input arrays, followed by the expected output. ``name`` is what the output
    is called in an error message.
    """
    dtype = problem[0].dtype
    if output.dtype != dtype:
        raise WrongResult("%s is %s, not %s" % (name, output.dtype, dtype))
    tolerance = tolerances.FLOAT16 if dtype == "float16" else float32_tolerance(adapter.device)
    return reference.check_close(name, output, problem[-1], tolerance)
