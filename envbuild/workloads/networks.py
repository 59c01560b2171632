"""Define the neural networks that the workloads run, in a form that works with every framework.

Each network is a function. Its first argument, ``ops``, is the framework's ``Adapter``, which
provides operations such as ``matmul``. The other arguments are the framework's tensors.
"""

MYPY = False
if MYPY:
    from typing import Any, Callable

BATCH_NORM_EPSILON = 1e-3

# These sizes are constants, because some frameworks' tensors are symbols that have no shape.
LENET_BATCH_SIZE = 100
_LENET_FEATURES = 800
_TWO_LAYER_OUTPUTS = 128 * 4


def from_operation(operation):
    # type: (Callable[..., Any]) -> Callable[..., Any]
    """Turn a framework's function, such as ``torch.matmul``, into a network.

    A network takes an adapter before its tensors, so the returned function accepts and ignores that
    first argument.
    """
    return lambda ops, *tensors: operation(*tensors)


def at_operator(ops, left, right):
    # type: (Any, Any, Any) -> Any
    """Compute ``left @ right``, in a syntax that Python 2 accepts."""
    return left.__matmul__(right)


def product(ops, left, right):
    # type: (Any, Any, Any) -> Any
    """Multiply two matrices."""
    return ops.matmul(left, right)


def same_conv(ops, images, filters):
    # type: (Any, Any, Any) -> Any
    """Convolve with a padding of 1, which keeps the images' size for 3x3 filters."""
    return ops.conv(images, filters, 1)


def valid_conv(ops, images, filters):
    # type: (Any, Any, Any) -> Any
    """Convolve without padding."""
    return ops.conv(images, filters, 0)


def unet(ops, images, filters):
    # type: (Any, Any, Any) -> Any
    """Compute the first layer of a U-Net: a convolution, and then ELU."""
    return ops.elu(ops.conv(images, filters, 1))


def batch_norm(ops, images, scale, shift, mean, variance):
    # type: (Any, Any, Any, Any, Any, Any) -> Any
    """Apply batch normalisation with the given statistics, as in inference."""
    return ops.batch_norm(images, scale, shift, mean, variance, BATCH_NORM_EPSILON)


def two_layer_loss(ops, inputs, targets, weights1, weights2):
    # type: (Any, Any, Any, Any, Any) -> Any
    """Compute the mean squared error of a network with one hidden layer."""
    hidden = ops.tanh(ops.matmul(inputs, weights1))
    residual = ops.matmul(hidden, weights2) - targets
    return ops.total(residual * residual) * (1.0 / _TWO_LAYER_OUTPUTS)


def lenet(ops, images, filters1, filters2, weights1, weights2):
    # type: (Any, Any, Any, Any, Any, Any) -> Any
    """Compute LeNet's scores: two convolutions with pooling, and then two dense layers."""
    for filters in (filters1, filters2):
        activations = ops.tanh(ops.conv(images, filters, 0))
        images = ops.pool(activations)
    features = ops.flatten(images, _LENET_FEATURES)
    hidden = ops.tanh(ops.matmul(features, weights1))
    return ops.matmul(hidden, weights2)


def lenet_loss(ops, images, labels, *weights):
    # type: (Any, Any, Any, Any) -> Any
    """Compute LeNet's mean cross entropy over a batch. The labels are one-hot."""
    log_probabilities = ops.log_softmax(lenet(ops, images, *weights))
    return ops.total(log_probabilities * labels) * (-1.0 / LENET_BATCH_SIZE)
