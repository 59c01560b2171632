"""Define ``Adapter``, the interface through which the shared workloads use each framework."""

import re

from . import networks
from .isolation import Skip

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Optional, Sequence, Set, Tuple

    Network = Callable[..., Any]
    NamedNetworks = List[Tuple[str, Network]]


class Adapter(object):
    """Runs networks with one framework on one device. Creating an adapter imports the framework.

    A network is a function of an adapter and of tensors (see ``networks.py``). It calls these
    operations, which a subclass provides. Images have their channels first.

    - Always: ``matmul``, ``conv``, ``tanh``, ``elu``, ``pool``, ``flatten`` and ``batch_norm``.
    - For training: ``log_softmax``, and ``total``, the sum of all elements.

    The methods below take and return NumPy arrays. They must call ``record_device`` for each
    result, which is how a silent fallback to the CPU is detected.
    """

    has_gradients = True
    # A regex for the error that the framework raises if an operation lacks float16 on the CPU.
    no_float16_error = None  # type: Optional[str]

    def __init__(self, device):
        # type: (str) -> None
        self.device = device
        self.devices_used = set()  # type: Set[str]

    def record_device(self, on_gpu):
        # type: (bool) -> None
        """Record whether the framework says that it computed a result on the GPU or on the CPU.

        A workload fails if any of its results was computed on the wrong device.
        """
        self.devices_used.add("gpu" if on_gpu else "cpu")

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        """Run a network on the arrays, and return its output."""
        raise NotImplementedError

    def forward_in_float16(self, description, network, arrays):
        # type: (str, Network, Sequence[Any]) -> Any
        """Call ``forward`` on float16 arrays.

        Raise Skip if the device is the CPU, and this release of the framework has no float16
        version of an operation for the CPU.

        ``description`` names the operation in the Skip message, as in "float16 product".
        """
        try:
            return self.forward(network, arrays)
        except Exception as error:
            pattern = self.no_float16_error
            if self.device == "cpu" and pattern and re.search(pattern, str(error)):
                raise Skip("this release has no %s on the CPU" % description)
            raise

    def backward(self, network, arrays, output_gradient):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        """Run a network forward, and then backpropagate ``output_gradient`` through it.

        Return a list: the network's output, followed by the gradient of each of ``arrays``.
        """
        raise NotImplementedError

    def train(self, loss, batches, weights, learning_rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        """Take one step of gradient descent on each batch, and return the loss before each step.

        ``loss`` is a network that computes the loss from the arrays of one batch, followed by the
        weights. ``weights`` has the weights' initial values.
        """
        raise NotImplementedError

    def other_products(self):
        # type: () -> NamedNetworks
        """Return the framework's ways to multiply matrices other than ``matmul``, such as ``@``.

        Each is a pair of a name and a network, which must give the same result as ``matmul``.
        """
        return []

    def other_convolutions(self):
        # type: () -> NamedNetworks
        """Return the framework's common ways to convolve, other than the one in ``conv``.

        Each is a pair of a name and a network, which must give the same result as
        ``networks.same_conv``.
        """
        return []

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
        """Return the framework's elementwise operations and reductions, by name.

        The names, such as "relu" and "sum", must be keys of ``reference.elementwise_problems``.
        """
        raise NotImplementedError

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        """Put each array on its own GPU, add them, and return the sum that each GPU receives."""
        raise NotImplementedError

    def uses_cudnn(self):
        # type: () -> Optional[bool]
        """Run a convolution, and return whether the framework reports that cuDNN computed it.

        Return None if the framework does not report this. The caller then relies on cuDNN's log.
        """
        # This imports NumPy, which must happen only in a job's own process.
        from . import reference

        images, filters, _ = reference.conv_problem()
        self.forward(networks.same_conv, (images, filters))
        return None  # noqa: RET501

    def peak_gpu_memory(self):
        # type: () -> int
        """Return the most GPU memory that the framework has used, in bytes, or raise if unknown."""
        raise NotImplementedError

    def keras(self):
        # type: () -> Any
        """Return the Keras module, set up to use this framework as its backend."""
        raise NotImplementedError

    def predict(self, model, inputs):
        # type: (Any, Any) -> Any
        """Return a Keras model's output for the inputs."""
        raise NotImplementedError
