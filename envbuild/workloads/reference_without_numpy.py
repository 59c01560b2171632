"""Provide small workload inputs and their expected outputs, for an image that has no NumPy.

Everything is computed in pure Python, and arrays are nested lists.
"""

import itertools
import math
import operator
import random

from .tolerances import WrongResult, check_tolerance

MYPY = False
if MYPY:
    from typing import Any, List, Sequence, Tuple

    Matrix = List[List[float]]

STEPS = 20
LEARNING_RATE = 0.3


def random_array(seed, *shape):
    # type: (int, int) -> Any
    """Return random numbers between -1 and 1 that float16 can represent exactly."""
    generator = random.Random(seed)
    return _fill_array(shape, lambda: int(generator.random() * 2048 - 1024) / 1024.0)


def _fill_array(shape, next_value):
    # type: (Sequence[int], Any) -> Any
    """Return an array of this shape, calling ``next_value`` for each element."""
    if not shape:
        return next_value()
    return [_fill_array(shape[1:], next_value) for _ in range(shape[0])]


def _shape_of(values):
    # type: (Any) -> Tuple[int, ...]
    if not isinstance(values, list):
        return ()
    return (len(values),) + (_shape_of(values[0]) if values else ())


def _flatten(values):
    # type: (Any) -> List[float]
    if not isinstance(values, list):
        return [values]
    return [number for part in values for number in _flatten(part)]


def check_close(name, actual, expected, tolerance):
    # type: (str, Any, Any, float) -> float
    """Compare an array with the expected array, and return the relative error.

    Raise WrongResult if the shapes differ or the error is over ``tolerance``. ``name`` is what the
    array is called in that error's message.
    """
    if _shape_of(actual) != _shape_of(expected):
        raise WrongResult(
            "%s has shape %s, not %s" % (name, _shape_of(actual), _shape_of(expected))
        )
    expected_values = _flatten(expected)
    differences = [abs(a - b) for a, b in zip(_flatten(actual), expected_values)]
    # max() may ignore a NaN.
    has_nan = any(math.isnan(difference) for difference in differences)
    largest_difference = float("nan") if has_nan else max(differences)
    largest_value = max(abs(value) for value in expected_values)
    return check_tolerance(name, largest_difference / largest_value, tolerance)


def _transpose(matrix):
    # type: (Matrix) -> Matrix
    return [list(column) for column in zip(*matrix)]


def _multiply_matrices(left, right):
    # type: (Matrix, Matrix) -> Matrix
    columns = _transpose(right)
    product = []
    for row in left:
        product.append([sum(map(operator.mul, row, column)) for column in columns])
    return product


def _map_elements(function, *matrices):
    # type: (Any, Matrix) -> Matrix
    """Apply a function to the corresponding elements of the matrices."""
    return [list(map(function, *rows)) for rows in zip(*matrices)]


def matmul_problem():
    # type: () -> Tuple[Matrix, Matrix, Matrix]
    """Return two matrices and their product."""
    left, right = random_array(1, 32, 48), random_array(2, 48, 16)
    return left, right, _multiply_matrices(left, right)


def conv_problem():
    # type: () -> Tuple[Any, Any, Any]
    """Return the inputs of the convolution workload: images, 3x3 filters and an output gradient.

    The output gradient is where the backward pass starts.
    """
    return random_array(3, 2, 4, 8, 8), random_array(4, 8, 4, 3, 3), random_array(5, 2, 8, 8, 8)


def conv_answers():
    # type: () -> List[Any]
    """Return the expected output, image gradient and filter gradient for ``conv_problem``."""
    images, filters, output_gradient = conv_problem()
    # float() is 0.0.
    output = _fill_array(_shape_of(output_gradient), float)
    image_gradient = _fill_array(_shape_of(images), float)
    filter_gradient = _fill_array(_shape_of(filters), float)

    image_count, channels, height, width = _shape_of(images)
    sizes = (image_count, len(filters), channels, height, width, 3, 3)
    # n: image, f: filter, c: channel, y and x: position in the output, i and j: in the filter.
    for n, f, c, y, x, i, j in itertools.product(*map(range, sizes)):
        row, column = y + i - 1, x + j - 1
        if 0 <= row < height and 0 <= column < width:
            pixel = images[n][c][row][column]
            weight = filters[f][c][i][j]
            gradient = output_gradient[n][f][y][x]
            output[n][f][y][x] += pixel * weight
            image_gradient[n][c][row][column] += gradient * weight
            filter_gradient[f][c][i][j] += gradient * pixel
    return [output, image_gradient, filter_gradient]


def training_problem():
    # type: () -> Tuple[Matrix, Matrix, Matrix, Matrix]
    """Return the inputs, targets and weights for ``tanh(inputs @ weights1) @ weights2``."""
    inputs = random_array(6, 128, 4)
    targets = _map_elements(math.tanh, _multiply_matrices(inputs, random_array(7, 4, 4)))
    return inputs, targets, random_array(8, 4, 8), random_array(9, 8, 4)


def training_losses():
    # type: () -> List[float]
    """Train on ``training_problem`` by gradient descent, and return the loss before each step."""
    inputs, targets, weights1, weights2 = training_problem()
    output_count = len(_flatten(targets))
    step_size = 2 * LEARNING_RATE / output_count

    def update_weights(weights, layer_inputs, layer_residual):
        # type: (Matrix, Matrix, Matrix) -> Matrix
        gradients = _multiply_matrices(_transpose(layer_inputs), layer_residual)
        return _map_elements(lambda old, gradient: old - step_size * gradient, weights, gradients)

    losses = []
    for _ in range(STEPS):
        hidden = _map_elements(math.tanh, _multiply_matrices(inputs, weights1))
        residual = _map_elements(operator.sub, _multiply_matrices(hidden, weights2), targets)
        losses.append(sum(value * value for value in _flatten(residual)) / output_count)

        tanh_slopes = _map_elements(lambda value: 1 - value * value, hidden)
        propagated = _multiply_matrices(residual, _transpose(weights2))
        hidden_residual = _map_elements(operator.mul, propagated, tanh_slopes)
        weights1 = update_weights(weights1, inputs, hidden_residual)
        weights2 = update_weights(weights2, hidden, residual)
    return losses
