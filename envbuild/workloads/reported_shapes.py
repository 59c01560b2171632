"""Shapes on which people's jobs have failed, and NumPy's answers to them in double precision."""

import itertools

import numpy

from .networks import EPSILON
from .reference import random

MYPY = False
if MYPY:
    from typing import Any, Iterator, List, Sequence, Tuple

LENET_RATE = 0.1


def _taps(images, size):
    # type: (Any, Sequence[int]) -> Iterator[Any]
    """The part of the images that each of a filter's taps sees, as an index."""
    for offsets in itertools.product(*map(range, size)):
        spans = zip(offsets, images.shape[2:], size)
        yield (Ellipsis,) + tuple(slice(at, at + length - n + 1) for at, length, n in spans)


def _patches(images, size):
    # type: (Any, Sequence[int]) -> Any
    """Indexed by image, channel, tap and position."""
    return numpy.stack([images[tap] for tap in _taps(images, size)], 2).astype("float64")


def correlate(images, filters):
    # type: (Any, Any) -> Any
    """A convolution as networks mean it, with no padding, in any number of dimensions."""
    flat = filters.reshape(filters.shape[:2] + (-1,)).astype("float64")
    patches = _patches(images, filters.shape[2:])
    return numpy.tensordot(flat, patches, ((1, 2), (1, 2))).swapaxes(0, 1)


def unet_problem():
    # type: () -> Tuple[Any, Any, Any]
    images, filters = random(11, 2, 1, 512, 512), random(12, 32, 1, 3, 3) / 3
    output = correlate(numpy.pad(images, ((0, 0), (0, 0), (1, 1), (1, 1)), "constant"), filters)
    # ELU, in place: the output has 17 million values.
    below = numpy.minimum(output, 0)
    numpy.exp(below, out=below)
    below -= 1
    return images, filters, numpy.maximum(output, below, out=output)


def conv3d_problem():
    # type: () -> Tuple[Any, Any, Any]
    volumes = random(13, 2, 4, 12, 16, 20).astype("float16")
    filters = (random(14, 8, 4, 3, 3, 3) / 10).astype("float16")
    return volumes, filters, correlate(volumes, filters)


def lenet_problem():
    # type: () -> Tuple[List[Tuple[Any, Any]], List[Any]]
    """Three batches of 100 noisy copies of ten patterns, with their labels; and the weights."""
    batches = []
    for step in range(3):
        digits = (numpy.arange(100) + step) % 10
        images = random(15, 10, 1, 28, 28)[digits] + random(16 + step, 100, 1, 28, 28) / 4
        batches.append((images, numpy.eye(10, dtype="float32")[digits]))
    filters = [random(20, 20, 1, 5, 5) / 10, random(21, 50, 20, 5, 5) / 25]
    return batches, filters + [random(22, 800, 500) / 28, random(23, 500, 10) / 22]


def _pool(images):
    # type: (Any) -> Any
    rows = numpy.maximum(images[:, :, ::2], images[:, :, 1::2])
    return numpy.maximum(rows[..., ::2], rows[..., 1::2])


def _spread(pooled):
    # type: (Any) -> Any
    return pooled.repeat(2, 2).repeat(2, 3)


def lenet_layers(images, weights):
    # type: (Any, Sequence[Any]) -> List[Any]
    """The images, and what each layer makes of them. The scores come last."""
    layers = [images]
    for filters in weights[:2]:
        layers.append(numpy.tanh(correlate(layers[-1], filters)))
        layers.append(_pool(layers[-1]))
    hidden = numpy.tanh(layers[-1].reshape(len(images), -1).dot(weights[2]))
    return layers + [hidden, hidden.dot(weights[3])]


def _lenet_gradients(layers, weights, to_scores):
    # type: (Sequence[Any], Sequence[Any], Any) -> List[Any]
    pooled, hidden = layers[4:6]
    to_hidden = to_scores.dot(weights[3].T) * (1 - hidden**2)
    gradients = [pooled.reshape(len(pooled), -1).T.dot(to_hidden), hidden.T.dot(to_scores)]
    back = to_hidden.dot(weights[2].T).reshape(pooled.shape)
    for index in (1, 0):
        inputs, active, pooled = layers[2 * index : 2 * index + 3]
        filters, size = weights[index], weights[index].shape[2:]
        back = _spread(back * (1 - pooled**2)) * (active == _spread(pooled))
        to_filters = numpy.tensordot(back, _patches(inputs, size), ((0, 2, 3), (0, 3, 4)))
        gradients.insert(0, to_filters.reshape(filters.shape))
        shares = numpy.tensordot(filters.reshape(filters.shape[:2] + (-1,)), back, (0, 1))
        back = numpy.zeros(inputs.shape)
        for number, tap in enumerate(_taps(inputs, size)):
            back[tap] += shares[:, number].swapaxes(0, 1)
    return gradients


def lenet_losses(batches, weights):
    # type: (Sequence[Tuple[Any, Any]], Sequence[Any]) -> List[float]
    """The loss before each step.

    Gradients are not compared one by one: rounding decides which of two near values a pool keeps,
    and that moves a gradient far more than it moves the next loss.
    """
    losses = []
    for images, labels in batches:
        layers = lenet_layers(images, weights)
        chances = numpy.exp(layers[-1])
        chances /= chances.sum(1, keepdims=True)
        losses.append(float(-(labels * numpy.log(chances)).sum(1).mean()))
        if len(losses) < len(batches):
            gradients = _lenet_gradients(layers, weights, (chances - labels) / len(labels))
            weights = [old - LENET_RATE * step for old, step in zip(weights, gradients)]
    return losses


def batch_norm_problem(batch):
    # type: (int) -> List[Any]
    """Images that all differ, and each channel's scale, shift, mean and variance."""
    images = random(24, 1, 32, 512, 180) + random(25, batch, 32, 1, 1)
    return [images, random(26, 32), random(27, 32), random(28, 32), random(29, 32) ** 2 + 0.5]


def batch_norm_answer(image, statistics):
    # type: (Any, Sequence[Any]) -> Any
    scale, shift, mean, variance = (row.astype("float64")[:, None, None] for row in statistics)
    return (image - mean) * (scale / numpy.sqrt(variance + EPSILON)) + shift
