"""Small problems and their answers in plain Python, for an image that has no NumPy.

Arrays are nested lists.
"""

import itertools
import math
import random

from .tolerances import WrongResult, within

MYPY = False
if MYPY:
    from typing import Any, List, Sequence, Tuple

    Matrix = List[List[float]]

STEPS = 20
LEARNING_RATE = 0.3


def array(seed, *shape):
    # type: (int, int) -> Any
    """Numbers between -1 and 1 that float16 holds exactly."""
    source = random.Random(seed)
    return _filled(shape, lambda: int(source.random() * 2048 - 1024) / 1024.0)


def _filled(shape, value):
    # type: (Sequence[int], Any) -> Any
    return [_filled(shape[1:], value) for _ in range(shape[0])] if shape else value()


def _shape(values):
    # type: (Any) -> Tuple[int, ...]
    if not isinstance(values, list):
        return ()
    return (len(values),) + (_shape(values[0]) if values else ())


def _flat(values):
    # type: (Any) -> List[float]
    return [x for part in values for x in _flat(part)] if isinstance(values, list) else [values]


def compare(what, got, expected, tolerance):
    # type: (str, Any, Any, float) -> float
    """Return the relative error, or raise if it is too large or is no number."""
    if _shape(got) != _shape(expected):
        raise WrongResult("%s has shape %s, not %s" % (what, _shape(got), _shape(expected)))
    misses = [abs(a - b) for a, b in zip(_flat(got), _flat(expected))]
    # max() passes over a NaN.
    worst = float("nan") if any(map(math.isnan, misses)) else max(misses)
    return within(what, worst / max(map(abs, _flat(expected))), tolerance)


def _transposed(matrix):
    # type: (Matrix) -> Matrix
    return [list(column) for column in zip(*matrix)]


def _product(left, right):
    # type: (Matrix, Matrix) -> Matrix
    columns = _transposed(right)
    return [[sum(a * b for a, b in zip(row, column)) for column in columns] for row in left]


def _each(function, *matrices):
    # type: (Any, Matrix) -> Matrix
    return [list(map(function, *rows)) for rows in zip(*matrices)]


def matmul_problem():
    # type: () -> Tuple[Matrix, Matrix, Matrix]
    left, right = array(1, 32, 48), array(2, 48, 16)
    return left, right, _product(left, right)


def conv_problem():
    # type: () -> Tuple[Any, Any, Any]
    """Images, 3x3 filters, and the gradient that comes back to their same-padded convolution."""
    return array(3, 2, 4, 8, 8), array(4, 8, 4, 3, 3), array(5, 2, 8, 8, 8)


def conv_answers():
    # type: () -> List[Any]
    """The output, the images' gradient and the filters' gradient."""
    images, filters, upstream = conv_problem()
    output, to_images, to_filters = (_filled(_shape(a), float) for a in (upstream, images, filters))
    count, channels, height, width = _shape(images)
    sizes = (count, len(filters), channels, height, width, 3, 3)
    for n, f, c, y, x, i, j in itertools.product(*map(range, sizes)):
        row, column = y + i - 1, x + j - 1
        if 0 <= row < height and 0 <= column < width:
            pixel, tap, back = images[n][c][row][column], filters[f][c][i][j], upstream[n][f][y][x]
            output[n][f][y][x] += pixel * tap
            to_images[n][c][row][column] += back * tap
            to_filters[f][c][i][j] += back * pixel
    return [output, to_images, to_filters]


def training_problem():
    # type: () -> Tuple[Matrix, Matrix, Matrix, Matrix]
    """Inputs, targets and the two weight matrices of ``tanh(inputs @ first) @ second``."""
    inputs = array(6, 128, 4)
    return (
        inputs,
        _each(math.tanh, _product(inputs, array(7, 4, 4))),
        array(8, 4, 8),
        array(9, 8, 4),
    )


def training_losses():
    # type: () -> List[float]
    """The mean squared error before each step of gradient descent."""
    inputs, targets, first, second = training_problem()
    size, losses = len(_flat(targets)), []

    def stepped(weights, layer, back):
        # type: (Matrix, Matrix, Matrix) -> Matrix
        slopes = _product(_transposed(layer), back)
        return _each(lambda old, slope: old - slope * 2 * LEARNING_RATE / size, weights, slopes)

    for _ in range(STEPS):
        hidden = _each(math.tanh, _product(inputs, first))
        miss = _each(lambda got, wanted: got - wanted, _product(hidden, second), targets)
        losses.append(sum(value * value for value in _flat(miss)) / size)
        back = _each(lambda b, h: b * (1 - h * h), _product(miss, _transposed(second)), hidden)
        first, second = stepped(first, inputs, back), stepped(second, hidden, miss)
    return losses
