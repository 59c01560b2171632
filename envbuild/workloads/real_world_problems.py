"""Provide the inputs and expected outputs of the workloads unet, conv3d, lenet and batchnorm.

The arrays have shapes that have made users' programs fail. NumPy computes the expected outputs in
float64.
"""

import itertools

import numpy

from .networks import BATCH_NORM_EPSILON, LENET_BATCH_SIZE
from .reference import random_array

MYPY = False
if MYPY:
    from typing import Any, Iterator, List, Sequence, Tuple

LENET_LEARNING_RATE = 0.1
_LENET_STEPS = 3
_LENET_CLASSES = 10


def filter_windows(images, filter_size):
    # type: (Any, Sequence[int]) -> Iterator[Tuple[Tuple[int, ...], Tuple[Any, ...]]]
    """Yield ``(position, window)`` for each weight in a convolution filter of size ``filter_size``.

    ``position`` is the weight's index in the filter, such as ``(0, 2)``. ``window`` is a tuple of
    slices: ``images[window]`` has all the pixels that this weight multiplies as the filter moves
    across the images.
    """
    for position in itertools.product(*map(range, filter_size)):
        window = [Ellipsis]  # type: List[Any]
        for start, image_length, filter_length in zip(position, images.shape[2:], filter_size):
            window.append(slice(start, start + image_length - filter_length + 1))
        yield position, tuple(window)


def _extract_patches(images, filter_size):
    # type: (Any, Sequence[int]) -> Any
    """Return the pixels that each filter weight multiplies in a convolution (known as im2col).

    The array's axes are the image, the channel, the position in the filter, and then the position
    in the output.
    """
    windows = [images[window] for _, window in filter_windows(images, filter_size)]
    return numpy.stack(windows, 2).astype("float64")


def cross_correlate(images, filters):
    # type: (Any, Any) -> Any
    """Convolve the images with the filters, without padding, in any number of dimensions.

    As in a neural network, the filters are not flipped, so strictly this is a cross-correlation.
    """
    flat_filters = filters.reshape(filters.shape[:2] + (-1,)).astype("float64")
    patches = _extract_patches(images, filters.shape[2:])
    return numpy.tensordot(flat_filters, patches, ((1, 2), (1, 2))).swapaxes(0, 1)


def unet_problem():
    # type: () -> Tuple[Any, Any, Any]
    """Return images, filters and the output of ``networks.unet`` for them."""
    images = random_array(11, 2, 1, 512, 512)
    filters = random_array(12, 32, 1, 3, 3) / 3
    padded = numpy.pad(images, ((0, 0), (0, 0), (1, 1), (1, 1)), "constant")
    output = cross_correlate(padded, filters)
    # ELU is computed in place, because the output has 17 million values.
    negative_part = numpy.minimum(output, 0)
    numpy.exp(negative_part, out=negative_part)
    negative_part -= 1
    return images, filters, numpy.maximum(output, negative_part, out=output)


def conv3d_problem():
    # type: () -> Tuple[Any, Any, Any]
    """Return float16 volumes and filters, and their convolution."""
    volumes = random_array(13, 2, 4, 12, 16, 20).astype("float16")
    filters = (random_array(14, 8, 4, 3, 3, 3) / 10).astype("float16")
    return volumes, filters, cross_correlate(volumes, filters)


def lenet_problem():
    # type: () -> Tuple[List[Tuple[Any, Any]], List[Any]]
    """Return LeNet's batches, as pairs of images and labels, and its initial weights.

    Each class is a random pattern, and each image is a noisy copy of its class's pattern.
    """
    patterns = random_array(15, _LENET_CLASSES, 1, 28, 28)
    one_hot_labels = numpy.eye(_LENET_CLASSES, dtype="float32")
    batches = []
    for step in range(_LENET_STEPS):
        classes = (numpy.arange(LENET_BATCH_SIZE) + step) % _LENET_CLASSES
        noise = random_array(16 + step, LENET_BATCH_SIZE, 1, 28, 28) / 4
        batches.append((patterns[classes] + noise, one_hot_labels[classes]))
    weights = [
        random_array(20, 20, 1, 5, 5) / 10,
        random_array(21, 50, 20, 5, 5) / 25,
        random_array(22, 800, 500) / 28,
        random_array(23, 500, _LENET_CLASSES) / 22,
    ]
    return batches, weights


def _max_pool(images):
    # type: (Any) -> Any
    """Return the maximum of each 2x2 block."""
    rows = numpy.maximum(images[:, :, ::2], images[:, :, 1::2])
    return numpy.maximum(rows[..., ::2], rows[..., 1::2])


def _upsample(pooled):
    # type: (Any) -> Any
    """Double the images' height and width, by repeating each value over a 2x2 block."""
    return pooled.repeat(2, 2).repeat(2, 3)


def lenet_layers(images, weights):
    # type: (Any, Sequence[Any]) -> List[Any]
    """Run LeNet forward, and return a list of the input images and each layer's output.

    The last item has the class scores.
    """
    layers = [images]
    for filters in weights[:2]:
        layers.append(numpy.tanh(cross_correlate(layers[-1], filters)))
        layers.append(_max_pool(layers[-1]))
    hidden = numpy.tanh(layers[-1].reshape(len(images), -1).dot(weights[2]))
    return layers + [hidden, hidden.dot(weights[3])]


def _lenet_gradients(layers, weights, score_gradient):
    # type: (Sequence[Any], Sequence[Any], Any) -> List[Any]
    """Backpropagate through ``lenet_layers``, and return the gradient of each weight array."""
    pooled, hidden = layers[4:6]
    hidden_gradient = score_gradient.dot(weights[3].T) * (1 - hidden**2)
    features = pooled.reshape(len(pooled), -1)
    gradients = [features.T.dot(hidden_gradient), hidden.T.dot(score_gradient)]
    pooled_gradient = hidden_gradient.dot(weights[2].T).reshape(pooled.shape)

    for index in (1, 0):
        inputs, activations, pooled = layers[2 * index : 2 * index + 3]
        filters = weights[index]
        filter_size = filters.shape[2:]
        # Only the maximum of each block receives a gradient.
        is_maximum = activations == _upsample(pooled)
        conv_gradient = _upsample(pooled_gradient * (1 - pooled**2)) * is_maximum

        patches = _extract_patches(inputs, filter_size)
        filter_gradient = numpy.tensordot(conv_gradient, patches, ((0, 2, 3), (0, 3, 4)))
        gradients.insert(0, filter_gradient.reshape(filters.shape))

        # This layer's input is the pooled output of the layer before it.
        flat_filters = filters.reshape(filters.shape[:2] + (-1,))
        patch_gradients = numpy.tensordot(flat_filters, conv_gradient, (0, 1))
        pooled_gradient = numpy.zeros(inputs.shape)
        for number, (_, window) in enumerate(filter_windows(inputs, filter_size)):
            pooled_gradient[window] += patch_gradients[:, number].swapaxes(0, 1)
    return gradients


def lenet_losses(batches, weights):
    # type: (Sequence[Tuple[Any, Any]], Sequence[Any]) -> List[float]
    """Return LeNet's loss before each step of training.

    The workload compares losses because gradients are too sensitive. If two values are close,
    rounding decides which of them max pooling keeps. That choice changes a gradient far more than
    it changes the next loss.
    """
    losses = []
    for images, labels in batches:
        layers = lenet_layers(images, weights)
        probabilities = numpy.exp(layers[-1])
        probabilities /= probabilities.sum(1, keepdims=True)
        losses.append(float(-(labels * numpy.log(probabilities)).sum(1).mean()))
        if len(losses) < len(batches):
            gradients = _lenet_gradients(layers, weights, (probabilities - labels) / len(labels))
            weights = [old - LENET_LEARNING_RATE * step for old, step in zip(weights, gradients)]
    return losses


def batch_norm_problem(batch_size):
    # type: (int) -> List[Any]
    """Return the inputs for batch normalisation: images, scale, shift, mean and variance.

    Every image is different. The other four arrays have one value for each channel.
    """
    channels = 32
    images = random_array(24, 1, channels, 512, 180) + random_array(25, batch_size, channels, 1, 1)
    scale = random_array(26, channels)
    shift = random_array(27, channels)
    mean = random_array(28, channels)
    variance = random_array(29, channels) ** 2 + 0.5
    return [images, scale, shift, mean, variance]


def batch_norm_answer(image, statistics):
    # type: (Any, Sequence[Any]) -> Any
    """Return one image, normalised with the statistics from ``batch_norm_problem``."""
    scale, shift, mean, variance = (row.astype("float64")[:, None, None] for row in statistics)
    return (image - mean) * (scale / numpy.sqrt(variance + BATCH_NORM_EPSILON)) + shift
