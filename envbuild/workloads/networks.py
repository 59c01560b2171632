"""The workloads' networks, written once in terms of an adapter's operations."""

MYPY = False
if MYPY:
    from typing import Any, Callable

EPSILON = 1e-3


def single(operation):
    # type: (Callable[..., Any]) -> Callable[..., Any]
    """The network that is this one function of tensors."""
    return lambda ops, *tensors: operation(*tensors)


def at_operator(ops, left, right):
    # type: (Any, Any, Any) -> Any
    """``left @ right``, in a form that Python 2 can read."""
    return left.__matmul__(right)


def product(ops, left, right):
    # type: (Any, Any, Any) -> Any
    return ops.matmul(left, right)


def same_conv(ops, images, filters):
    # type: (Any, Any, Any) -> Any
    return ops.conv(images, filters, 1)


def valid_conv(ops, images, filters):
    # type: (Any, Any, Any) -> Any
    return ops.conv(images, filters, 0)


def unet(ops, images, filters):
    # type: (Any, Any, Any) -> Any
    return ops.elu(ops.conv(images, filters, 1))


def batch_norm(ops, images, scale, shift, mean, variance):
    # type: (Any, Any, Any, Any, Any, Any) -> Any
    return ops.batch_norm(images, scale, shift, mean, variance, EPSILON)


def two_layer_loss(ops, inputs, targets, first, second):
    # type: (Any, Any, Any, Any, Any) -> Any
    """The mean squared error of 128 rows of 4."""
    miss = ops.matmul(ops.tanh(ops.matmul(inputs, first)), second) - targets
    return ops.total(miss * miss) * (1.0 / 512)


def lenet(ops, images, first, second, third, fourth):
    # type: (Any, Any, Any, Any, Any, Any) -> Any
    for filters in (first, second):
        images = ops.pool(ops.tanh(ops.conv(images, filters, 0)))
    return ops.matmul(ops.tanh(ops.matmul(ops.flatten(images, 800), third)), fourth)


def lenet_loss(ops, images, labels, *weights):
    # type: (Any, Any, Any, Any) -> Any
    """The mean cross entropy of 100 images."""
    return ops.total(ops.log_softmax(lenet(ops, images, *weights)) * labels) * -0.01
