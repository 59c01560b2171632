"""The workloads. Each takes a function that makes an adapter, and the device asked for."""

import functools
import re
import sys

from . import collective, networks, reference, reported_shapes, tolerances
from .isolation import Skip, isolated
from .workload_report import report

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, Sequence

    from .adapter import Adapter, Network, Spellings

    Start = Callable[[], Adapter]

_NO_MEMORY = re.compile(
    r"(?i)out.of.memory|lack of memory|MemoryError|resource.?exhausted|ALLOC_FAILED|bad_alloc"
    r"|(failed to|can't|unable to) allocate"
)
_ATTEMPT_LIMIT = 300


allreduce = collective.allreduce


def _error(adapter, name, output, problem):
    # type: (Adapter, str, Any, Sequence[Any]) -> float
    """An output's error. The problem's last array is the answer."""
    dtype = problem[0].dtype
    if output.dtype != dtype:
        raise tolerances.WrongResult("%s is %s, not %s" % (name, output.dtype, dtype))
    tolerance = tolerances.FLOAT16 if dtype == "float16" else tolerances.float32(adapter.device)
    return reference.compare(name, output, problem[-1], tolerance)


def _worst(adapter, spellings, problem):
    # type: (Adapter, Spellings, Sequence[Any]) -> float
    """The largest error of several networks that should give the same answer."""
    outputs = ((name, adapter.forward(network, problem[:-1])) for name, network in spellings)
    return max([0.0] + [_error(adapter, name, output, problem) for name, output in outputs])


def _forward(adapter, what, network, problem):
    # type: (Adapter, str, Network, Sequence[Any]) -> Dict[str, Any]
    """Run a network on all of a problem's arrays but the last, which is the answer."""
    if problem[0].dtype == "float16":
        output = adapter.forward_in_float16(what, network, problem[:-1])
    else:
        output = adapter.forward(network, problem[:-1])
    return report(adapter, what, _error(adapter, "the output", output, problem))


def matmul(start, device):
    # type: (Start, str) -> Dict[str, Any]
    adapter = start()
    spellings = [("the output", networks.product)] + adapter.other_products()
    error = _worst(adapter, spellings, reference.matmul_problem())
    return report(adapter, "float32 product", error)


def elementwise(start, device):
    # type: (Start, str) -> Dict[str, Any]
    adapter, problems, errors = start(), reference.elementwise_problems(), []
    operations = adapter.elementwise()
    for name in sorted(operations):
        arrays, answer = problems[name][:-1], problems[name][-1]
        output = adapter.forward(networks.single(operations[name]), arrays)
        # Some frameworks have no scalars. TF32 is for products only.
        errors.append(reference.compare(name, output.squeeze(), answer, tolerances.FLOAT32))
    return report(adapter, ", ".join(sorted(operations)), max(errors))


def half(start, device):
    # type: (Start, str) -> Dict[str, Any]
    problem = reference.matmul_problem("float16")
    return _forward(start(), "float16 product", networks.product, problem)


def unet(start, device):
    # type: (Start, str) -> Dict[str, Any]
    return _forward(start(), "U-Net's first layer", networks.unet, reported_shapes.unet_problem())


def conv3d(start, device):
    # type: (Start, str) -> Dict[str, Any]
    problem = reported_shapes.conv3d_problem()
    return _forward(start(), "float16 3-D convolution", networks.valid_conv, problem)


def conv(start, device):
    # type: (Start, str) -> Dict[str, Any]
    adapter = start()
    images, filters, upstream = reference.conv_problem()
    problem = (images, filters, reference.conv_answers()[0])
    if adapter.differentiates:
        results = adapter.backward(networks.same_conv, (images, filters), upstream)
        error = reference.check_conv(results, tolerances.float32(device))
    else:
        error = _worst(adapter, [("the output", networks.same_conv)], problem)
    error = max(error, _worst(adapter, adapter.other_convolutions(), problem))
    return report(adapter, "forward and backward" if adapter.differentiates else "forward", error)


def train(start, device):
    # type: (Start, str) -> Dict[str, Any]
    adapter, problem = start(), reference.training_problem()
    batches = [problem[:2]] * reference.STEPS
    losses = adapter.descend(networks.two_layer_loss, batches, problem[2:], reference.LEARNING_RATE)
    return report(adapter, *reference.check_training(losses, tolerances.float32(device)))


def lenet(start, device):
    # type: (Start, str) -> Dict[str, Any]
    adapter = start()
    batches, weights = reported_shapes.lenet_problem()
    tolerance = tolerances.GPU_5X5 if device == "gpu" else tolerances.FLOAT32
    if not adapter.differentiates:
        images = batches[0][0]
        scores = adapter.forward(networks.lenet, [images] + weights)
        answer = reported_shapes.lenet_layers(images, weights)[-1]
        error = reference.compare("the output", scores, answer, tolerance)
        return report(adapter, "a batch of 100, forward", error)
    losses = adapter.descend(networks.lenet_loss, batches, weights, reported_shapes.LENET_RATE)
    expected = reported_shapes.lenet_losses(batches, weights)
    return report(adapter, *reference.check_losses(losses, expected, tolerance))


def keras(start, device):
    # type: (Start, str) -> Dict[str, Any]
    adapter, tolerance = start(), tolerances.float32(device)
    library = adapter.keras()
    inputs, targets, first, second = reference.training_problem()
    release = getattr(library, "__version__", "")
    plain = {"bias" if release.startswith("1.") else "use_bias": False}
    layers = [
        library.layers.Dense(32, activation="tanh", input_shape=(16,), **plain),
        library.layers.Dense(4, **plain),
    ]
    model = library.models.Sequential(layers)
    model.set_weights([first, second])
    output = adapter.predict(model, inputs)
    reference.compare("the output", output, reference.two_layers(inputs, first, second), tolerance)
    model.compile(library.optimizers.SGD(reference.LEARNING_RATE), "mse")
    # The batch size, the epochs and the verbosity: their names have changed, their order has not.
    losses = model.fit(inputs, targets, len(inputs), reference.STEPS, 0).history["loss"]
    what, error = reference.check_training(losses, tolerance)
    return report(adapter, ("Keras " + release).strip() + ", " + what, error)


def batchnorm(start, device):
    # type: (Start, str) -> Dict[str, Any]
    # Small on the CPU, where running out of memory may cost other programs their lives.
    return largest_batch(functools.partial(_batch_norm, start), 128 if device == "gpu" else 8)


def _batch_norm(start, batch):
    # type: (Start, int) -> Dict[str, Any]
    adapter, arrays = start(), reported_shapes.batch_norm_problem(batch)
    output = adapter.forward(networks.batch_norm, arrays)
    if len(output) != batch:
        raise tolerances.WrongResult("the output has %d images, not %d" % (len(output), batch))
    answers = (reported_shapes.batch_norm_answer(image, arrays[1:]) for image in arrays[0])
    error = max(
        reference.compare("the output", output[index], answer, tolerances.FLOAT32)
        for index, answer in enumerate(answers)
    )
    return report(adapter, "a batch of %d" % batch, error)


def largest_batch(attempt, first):
    # type: (Callable[[int], Dict[str, Any]], int) -> Dict[str, Any]
    """Halve the batch for as long as memory runs out.

    Each attempt has a process of its own: the kernel may kill it, and some frameworks do not
    recover from a failed allocation.
    """
    batch = first
    while True:
        result = isolated(functools.partial(attempt, batch), _ATTEMPT_LIMIT)
        if result["status"] == "skipped":
            raise Skip(result["detail"])
        if result["status"] == "passed":
            note = "; memory ran out at %d" % (2 * batch) if batch < first else ""
            return dict(result["facts"], batch=batch, summary=result["facts"]["summary"] + note)
        # A process that aborts leaves its reason only in its output.
        crash = result["output"] if result["detail"].startswith("the process") else ""
        if not _NO_MEMORY.search(result["detail"] + crash):
            sys.stderr.write(result["output"].encode("ascii", "replace").decode("ascii"))
            raise RuntimeError(result["detail"])
        if batch == 1:
            raise MemoryError("not even one image fits: " + result["detail"])
        batch //= 2
