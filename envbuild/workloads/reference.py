"""Provide the basic workloads' inputs, and check a framework's results against NumPy in float64."""

import numpy

from .tolerances import WrongResult, check_tolerance

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Sequence, Tuple

STEPS = 20
LEARNING_RATE = 0.1


def random_array(seed, *shape):
    # type: (int, int) -> Any
    """Return normally distributed float32 values. The same seed always gives the same values."""
    return numpy.random.RandomState(seed).standard_normal(shape).astype("float32")


def check_close(name, actual, expected, tolerance):
    # type: (str, Any, Any, float) -> float
    """Compare an array with the expected array, and return the relative error.

    Raise WrongResult if the shapes differ or the error is over ``tolerance``. ``name`` is what the
    array is called in that error's message.
    """
    # This is a copy, so the subtraction can be done in place. The arrays may be large.
    differences = numpy.array(numpy.asarray(actual), "float64")
    expected = numpy.asarray(expected, "float64")
    if differences.shape != expected.shape:
        raise WrongResult("%s has shape %s, not %s" % (name, differences.shape, expected.shape))
    differences -= expected
    error = float(_largest_magnitude(differences) / _largest_magnitude(expected))
    return check_tolerance(name, error, tolerance)


def _largest_magnitude(values):
    # type: (Any) -> Any
    """Return the largest absolute value, without copying the array. Any NaN in it gives NaN."""
    return numpy.abs([values.max(), values.min()]).max()


def matmul_problem(dtype="float32"):
    # type: (str) -> Tuple[Any, Any, Any]
    """Return two matrices and their product."""
    left = random_array(1, 256, 384).astype(dtype)
    right = random_array(2, 384, 128).astype(dtype)
    return left, right, numpy.dot(left.astype("float64"), right.astype("float64"))


def elementwise_problems():
    # type: () -> Dict[str, Tuple[Any, ...]]
    """Return the test data for each elementwise operation and reduction, by name, such as "relu".

    Each value has the input arrays, followed by the expected output. Softmax is applied to each
    row. The sum and the mean are taken over all elements.
    """
    # The offset keeps the sum away from zero, where a relative error has no meaning.
    values = random_array(30, 64, 96) + 0.5
    others = random_array(31, 64, 96)
    exact = values.astype("float64")
    exponentials = numpy.exp(exact)
    return {
        "relu": (values, numpy.maximum(exact, 0)),
        "softmax": (values, exponentials / exponentials.sum(1)[:, None]),
        "exp": (values, exponentials),
        "sum": (values, exact.sum()),
        "mean": (values, exact.mean()),
        "add": (values, others, exact + others),
        "multiply": (values, others, exact * others),
    }


def conv_problem():
    # type: () -> Tuple[Any, Any, Any]
    """Return the inputs of the convolution workload: images, 3x3 filters and an output gradient.

    The output gradient is where the backward pass starts.
    """
    images = random_array(3, 4, 8, 32, 32)
    filters = random_array(4, 16, 8, 3, 3)
    output_gradient = random_array(5, 4, 16, 32, 32)
    return images, filters, output_gradient


def conv_answers():
    # type: () -> List[Any]
    """Return the expected output, image gradient and filter gradient for ``conv_problem``."""
    images, filters, output_gradient = (array.astype("float64") for array in conv_problem())
    shifted_images = _shifted_copies(images)
    shifted_gradients = _shifted_copies(output_gradient)
    flipped_filters = filters[:, :, ::-1, ::-1]
    # n: image, c: channel, f: filter, h and w: position in the image, i and j: in the filter.
    return [
        numpy.einsum("ijnchw,fcij->nfhw", shifted_images, filters),
        numpy.einsum("ijnfhw,fcij->nchw", shifted_gradients, flipped_filters),
        numpy.einsum("ijnchw,nfhw->fcij", shifted_images, output_gradient),
    ]


def check_conv(results, tolerance):
    # type: (Sequence[Any], float) -> float
    """Compare a framework's results with ``conv_answers``, and return the largest relative error.

    ``results`` has the convolution's output, the images' gradient and the filters' gradient.
    """
    names = ("the output", "the input's gradient", "the filters' gradient")
    answers = conv_answers()
    return max(check_close(name, results[i], answers[i], tolerance) for i, name in enumerate(names))


def _shifted_copies(images):
    # type: (Any) -> Any
    """Pad the images with zeros, and return nine shifted copies: one for each weight of a filter.

    Copy ``[i, j]`` has the pixels that weight ``[i, j]`` of a 3x3 filter multiplies.
    """
    height, width = images.shape[2:]
    padded = numpy.pad(images, ((0, 0), (0, 0), (1, 1), (1, 1)), "constant")
    rows = []
    for i in range(3):
        rows.append([padded[:, :, i : i + height, j : j + width] for j in range(3)])
    return numpy.array(rows)


def training_problem():
    # type: () -> Tuple[Any, Any, Any, Any]
    """Return the inputs, targets and weights for ``tanh(inputs @ weights1) @ weights2``."""
    inputs = random_array(6, 128, 16)
    targets = numpy.tanh(numpy.dot(inputs, random_array(7, 16, 4)) / 4)
    weights1 = random_array(8, 16, 32) / 4
    weights2 = random_array(9, 32, 4) / 6
    return inputs, targets, weights1, weights2


def two_layer_output(inputs, weights1, weights2):
    # type: (Any, Any, Any) -> Any
    """Compute ``tanh(inputs @ weights1) @ weights2`` in float64."""
    return numpy.tanh(inputs.astype("float64").dot(weights1)).dot(weights2)


def check_training(losses, tolerance):
    # type: (Sequence[float], float) -> Tuple[str, float]
    """Compare a framework's losses on ``training_problem`` with those of training in NumPy.

    Return a one-line summary and the relative error, or raise WrongResult.
    """
    inputs, targets, weights1, weights2 = (array.astype("float64") for array in training_problem())
    expected = []
    for _ in range(STEPS):
        hidden = numpy.tanh(numpy.dot(inputs, weights1))
        residual = numpy.dot(hidden, weights2) - targets
        expected.append((residual**2).mean())
        output_step = residual * (2 * LEARNING_RATE / residual.size)
        weights1 = weights1 - numpy.dot(
            inputs.T, numpy.dot(output_step, weights2.T) * (1 - hidden**2)
        )
        weights2 = weights2 - numpy.dot(hidden.T, output_step)
    return check_losses(losses, expected, tolerance)


def check_losses(losses, expected, tolerance):
    # type: (Sequence[float], Sequence[float], float) -> Tuple[str, float]
    """Check that the loss fell as expected. Return a summary and the relative error."""
    if not losses[-1] < losses[0]:
        raise WrongResult("the loss went from %.3g to %.3g" % (losses[0], losses[-1]))
    error = check_close("the loss", losses, expected, tolerance)
    return "loss %.2f to %.2f in %d steps" % (losses[0], losses[-1], len(losses)), error
