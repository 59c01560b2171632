"""Probe MXNet and run the workloads on it.

The workloads use MXNet's symbolic API, because every release from 0.11 to 1.9 has that API.
"""

import operator
import os

from ..adapter import Adapter
from ..probes import library_versions
from ..workload_lists import TRAINING, workloads

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Optional, Sequence

    from ..adapter import NamedNetworks, Network

# Nothing is preloaded, because the threads of MXNet's engine do not survive a fork.
PRELOAD = ()


def describe():
    # type: () -> Dict[str, Any]
    """Import MXNet, and return its version and whether it was built with CUDA."""
    import mxnet

    # A cuDNN that is linked in statically may or may not export its functions.
    get_cudnn_version = getattr(mxnet.base._LIB, "cudnnGetVersion", None)
    features = mxnet.runtime.Features() if hasattr(mxnet, "runtime") else None
    return {
        "version": mxnet.__version__,
        "cpu_only": features is not None and not features.is_enabled("CUDA"),
        "cudnn": library_versions.format_cudnn_version(
            get_cudnn_version() if get_cudnn_version else None
        ),
    }


class MXNetAdapter(Adapter):
    """Runs networks with MXNet."""

    no_float16_error = r"(?i)only supports? float32|(fp16|float16).* not (implemented|supported)"

    def __init__(self, device):
        # type: (str) -> None
        os.environ.setdefault("MXNET_CUDNN_AUTOTUNE_DEFAULT", "0")
        import mxnet

        Adapter.__init__(self, device)
        self.mxnet, self.nd, self.sym = mxnet, mxnet.nd, mxnet.sym
        self.create_context = mxnet.gpu if device == "gpu" else mxnet.cpu
        self.context = self.create_context(0)
        self.matmul, self.tanh, self.total = self.sym.dot, self.sym.tanh, self.sym.sum
        self.log_softmax = self.sym.log_softmax
        # The array for each input symbol, by name. A symbol does not know its own shape.
        self.arrays = {}  # type: Dict[str, Any]

    def conv(self, images, filters, padding):
        # type: (Any, Any, int) -> Any
        """Convolve the images with the filters. ``padding`` is 0 or 1."""
        shape = self.arrays[filters.name].shape
        size = shape[2:]
        pad = (padding,) * len(size)
        return self.sym.Convolution(
            data=images, weight=filters, kernel=size, pad=pad, num_filter=shape[0], no_bias=True
        )

    def elu(self, values):
        # type: (Any) -> Any
        """Apply the ELU activation."""
        return self.sym.LeakyReLU(values, act_type="elu", slope=1)

    def pool(self, images):
        # type: (Any) -> Any
        """Take the maximum of each 2x2 block."""
        return self.sym.Pooling(images, pool_type="max", kernel=(2, 2), stride=(2, 2))

    def flatten(self, images, width):
        # type: (Any, int) -> Any
        """Reshape each image into a row of ``width`` values."""
        return self.sym.Flatten(images)

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (Any, Any, Any, Any, Any, float) -> Any
        """Normalise each channel with the given statistics."""
        return self.sym.BatchNorm(
            images, scale, shift, mean, variance, eps=epsilon, fix_gamma=False
        )

    def other_products(self):
        # type: () -> NamedNetworks
        """Return the matrix product functions besides ``matmul``, as (name, function) pairs."""

        def dense(_, left, right):
            # type: (Any, Any, Any) -> Any
            width = self.arrays[right.name].shape[1]
            weight = self.sym.transpose(right)
            return self.sym.FullyConnected(data=left, weight=weight, num_hidden=width, no_bias=True)

        return [("FullyConnected", dense)]

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
        """Return the elementwise operations and reductions, by name."""
        return {
            "relu": lambda values: self.sym.Activation(data=values, act_type="relu"),
            "softmax": self.sym.softmax,
            "exp": self.sym.exp,
            "sum": self.sym.sum,
            "mean": self.sym.mean,
            "add": operator.add,
            "multiply": operator.mul,
        }

    def _to_device(self, array):
        # type: (Any) -> Any
        return self.nd.array(array, self.context, array.dtype.type)

    def _to_host(self, array):
        # type: (Any) -> Any
        self.record_device(array.context.device_type == "gpu")
        return array.asnumpy()

    def _create_executor(self, network, arrays, trainable_count):
        # type: (Network, Sequence[Any], int) -> Any
        """Bind a network to its input arrays. Return MXNet's executor and the inputs' names.

        Gradients are computed only for the last ``trainable_count`` arrays.
        """
        names = ["input%d" % index for index in range(len(arrays))]
        self.arrays = dict(zip(names, map(self._to_device, arrays)))
        output = network(self, *map(self.sym.Variable, names))
        trainable_names = names[len(names) - trainable_count :]
        gradients = {name: self.arrays[name] * 0 for name in trainable_names}
        states = {name: self.arrays[name] for name in output.list_auxiliary_states()}
        executor = output.bind(self.context, self.arrays, gradients or None, aux_states=states)
        return executor, names

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        """Run a network on the arrays, and return its output."""
        executor, _ = self._create_executor(network, arrays, 0)
        return self._to_host(executor.forward()[0])

    def backward(self, network, arrays, output_gradient):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        """Backpropagate ``output_gradient``. Return the output, then each input's gradient."""
        executor, names = self._create_executor(network, arrays, len(arrays))
        output = self._to_host(executor.forward(is_train=True)[0])
        executor.backward(self._to_device(output_gradient))
        return [output] + [self._to_host(executor.grad_dict[name]) for name in names]

    def train(self, loss, batches, weights, learning_rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        """Take one step of gradient descent on each batch, and return the losses."""
        executor, names = self._create_executor(
            loss, list(batches[0]) + list(weights), len(weights)
        )
        losses = []
        for batch in batches:
            for name, array in zip(names, batch):
                self.arrays[name][:] = array
            value = self._to_host(executor.forward(is_train=True)[0])
            losses.append(float(value[0]))
            executor.backward(self.nd.ones((1,), self.context))
            for name in names[len(batch) :]:
                weight = self.arrays[name]
                self.nd.sgd_update(weight, executor.grad_dict[name], lr=learning_rate, out=weight)
        return losses

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        """Sum the arrays across the GPUs, and return the sum that each GPU receives.

        This uses MXNet's key-value store (KVStore) of the type "device", which adds on the GPUs.
        """
        parts = [
            self.nd.array(array, self.create_context(rank)) for rank, array in enumerate(arrays)
        ]
        sums = [self.nd.zeros(part.shape, part.context) for part in parts]
        store = self.mxnet.kv.create("device")
        store.init(0, sums[0])
        store.push(0, parts)
        store.pull(0, out=sums)
        return {str(total.context): self._to_host(total) for total in sums}

    def uses_cudnn(self):
        # type: () -> Optional[bool]
        """Run a convolution. Return False if MXNet was built without cuDNN, and otherwise None.

        None means that MXNet does not tell whether it used cuDNN. Releases before 1.5 always give
        None, because they do not report how they were built.
        """
        Adapter.uses_cudnn(self)
        runtime = getattr(self.mxnet, "runtime", None)
        if runtime and not runtime.Features().is_enabled("CUDNN"):
            return False
        return None


QUICK = workloads(MXNetAdapter, TRAINING + ("elementwise",))
FULL = QUICK + workloads(MXNetAdapter, ["batchnorm", "allreduce"])
