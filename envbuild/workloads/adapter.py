"""What a framework must offer for the shared workloads to run on it."""

import re

from .isolation import Skip

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Optional, Sequence, Set, Tuple

    Network = Callable[..., Any]
    Spellings = List[Tuple[str, Network]]
    Workload = Callable[[str], Dict[str, Any]]

INFERENCE = ("matmul", "conv", "half", "unet", "conv3d", "lenet")
TRAINING = INFERENCE + ("train",)


class Adapter(object):
    """One framework on one device. Making one imports the framework.

    A network is a function of the adapter and of tensors, in ``networks``. It calls the adapter's
    operations, which take channels first: ``matmul``, ``conv``, ``tanh``, ``elu``, ``pool``,
    ``flatten`` and ``batch_norm``, and for training ``log_softmax`` and ``total``. The methods
    here run a network on NumPy's arrays, and tell ``saw`` where the framework did the work.
    """

    differentiates = True
    # Matches the error of a release that has no float16 version of an operation on the CPU.
    no_float16 = None  # type: Optional[str]

    def __init__(self, device):
        # type: (str) -> None
        self.device = device
        self.places = set()  # type: Set[str]

    def saw(self, on_gpu):
        # type: (bool) -> None
        self.places.add("gpu" if on_gpu else "cpu")

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        raise NotImplementedError

    def forward_in_float16(self, what, network, arrays):
        # type: (str, Network, Sequence[Any]) -> Any
        """As ``forward``, but skipped where the release has no such thing on the CPU."""
        try:
            return self.forward(network, arrays)
        except Exception as error:
            if self.device == "cpu" and self.no_float16 and re.search(self.no_float16, str(error)):
                raise Skip("this release has no %s on the CPU" % what)
            raise

    def backward(self, network, arrays, upstream):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        """The output, and then each array's gradient, given the output's."""
        raise NotImplementedError

    def descend(self, loss, batches, weights, rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        """Take a step of gradient descent on each batch, and return the loss before each."""
        raise NotImplementedError

    def other_products(self):
        # type: () -> Spellings
        """The framework's other common ways to write ``networks.product``, by name."""
        return []

    def other_convolutions(self):
        # type: () -> Spellings
        """The same for ``networks.same_conv``."""
        return []

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
        """Functions of tensors, for those of ``reference.elementwise_problems`` that it has."""
        raise NotImplementedError

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        """Put each array on a GPU of its own, and return the sum that each GPU gets, by GPU."""
        raise NotImplementedError

    def uses_cudnn(self):
        # type: () -> Optional[bool]
        """Convolve as ``conv`` does. Return whether the framework shows that cuDNN did it.

        None means that it does not show, which leaves it to cuDNN's own log.
        """
        from . import networks, reference

        self.forward(networks.same_conv, reference.conv_problem()[:2])
        return None  # noqa: RET501

    def peak_gpu_memory(self):
        # type: () -> int
        """The most bytes that the framework has held on the GPU. Raises where it does not tell."""
        raise NotImplementedError

    def keras(self):
        # type: () -> Any
        """Keras's module, set to work through this framework."""
        raise NotImplementedError

    def predict(self, model, inputs):
        # type: (Any, Any) -> Any
        """A Keras model's output."""
        raise NotImplementedError


def workloads(kind, names):
    # type: (Callable[[str], Adapter], Sequence[str]) -> List[Workload]
    """These functions of ``jobs``, for this framework."""

    def bind(name):
        # type: (str) -> Workload
        def workload(device):
            # type: (str) -> Dict[str, Any]
            # Not before the job's own process, so that a broken NumPy fails only a job.
            from . import jobs

            return dict(getattr(jobs, name)(lambda: kind(device), device))

        workload.__name__ = name
        if name == "conv":
            ask_about_cudnn(workload, kind)
        return workload

    return [bind(name) for name in names]


def ask_about_cudnn(workload, kind):
    # type: (Any, Callable[[str], Adapter]) -> None
    """Have ``supervise`` find out whether cuDNN is used, once this workload passes on a GPU."""
    workload.uses_cudnn = lambda: kind("gpu").uses_cudnn()
