"""MXNet's adapter. It uses symbols, which every release from 0.11 to 1.9 has."""

import operator
import os

from ..adapter import TRAINING, Adapter, workloads
from ..probes import loaded_libraries

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Optional, Sequence

    from ..adapter import Network, Spellings

# Its engine's threads do not survive a fork.
PRELOAD = ()


def describe():
    # type: () -> Dict[str, Any]
    import mxnet

    # A cuDNN that is linked in statically may or may not show its functions.
    cudnn = getattr(mxnet.base._LIB, "cudnnGetVersion", None)
    features = mxnet.runtime.Features() if hasattr(mxnet, "runtime") else None
    return {
        "version": mxnet.__version__,
        "cpu_only": features is not None and not features.is_enabled("CUDA"),
        "cudnn": loaded_libraries.cudnn_release(cudnn() if cudnn else None),
    }


class MXNet(Adapter):
    no_float16 = r"(?i)only supports? float32|(fp16|float16).* not (implemented|supported)"

    def __init__(self, device):
        # type: (str) -> None
        os.environ.setdefault("MXNET_CUDNN_AUTOTUNE_DEFAULT", "0")
        import mxnet

        Adapter.__init__(self, device)
        self.mxnet, self.nd, self.sym = mxnet, mxnet.nd, mxnet.sym
        self.place = mxnet.gpu if device == "gpu" else mxnet.cpu
        self.context = self.place(0)
        self.matmul, self.tanh, self.total = self.sym.dot, self.sym.tanh, self.sym.sum
        self.log_softmax = self.sym.log_softmax
        self.arrays = {}  # type: Dict[str, Any]

    def conv(self, images, filters, padding):
        # type: (Any, Any, int) -> Any
        shape = self.arrays[filters.name].shape
        size, pad = shape[2:], (padding,) * len(shape[2:])
        return self.sym.Convolution(
            data=images, weight=filters, kernel=size, pad=pad, num_filter=shape[0], no_bias=True
        )

    def elu(self, values):
        # type: (Any) -> Any
        return self.sym.LeakyReLU(values, act_type="elu", slope=1)

    def pool(self, images):
        # type: (Any) -> Any
        return self.sym.Pooling(images, pool_type="max", kernel=(2, 2), stride=(2, 2))

    def flatten(self, images, width):
        # type: (Any, int) -> Any
        return self.sym.Flatten(images)

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (Any, Any, Any, Any, Any, float) -> Any
        return self.sym.BatchNorm(
            images, scale, shift, mean, variance, eps=epsilon, fix_gamma=False
        )

    def other_products(self):
        # type: () -> Spellings
        def dense(_, left, right):
            # type: (Any, Any, Any) -> Any
            width, weight = self.arrays[right.name].shape[1], self.sym.transpose(right)
            return self.sym.FullyConnected(data=left, weight=weight, num_hidden=width, no_bias=True)

        return [("FullyConnected", dense)]

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
        return {
            "relu": lambda values: self.sym.Activation(data=values, act_type="relu"),
            "softmax": self.sym.softmax,
            "exp": self.sym.exp,
            "sum": self.sym.sum,
            "mean": self.sym.mean,
            "add": operator.add,
            "multiply": operator.mul,
        }

    def _put(self, array):
        # type: (Any) -> Any
        return self.nd.array(array, self.context, array.dtype.type)

    def _get(self, array):
        # type: (Any) -> Any
        self.saw(array.context.device_type == "gpu")
        return array.asnumpy()

    def _bind(self, network, arrays, learnt):
        # type: (Network, Sequence[Any], int) -> Any
        """An executor that has gradients for the last ``learnt`` arrays, and the arrays' names."""
        names = ["input%d" % index for index in range(len(arrays))]
        self.arrays = dict(zip(names, map(self._put, arrays)))
        output = network(self, *map(self.sym.Variable, names))
        gradients = {name: self.arrays[name] * 0 for name in names[len(names) - learnt :]}
        states = {name: self.arrays[name] for name in output.list_auxiliary_states()}
        return output.bind(self.context, self.arrays, gradients or None, aux_states=states), names

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        return self._get(self._bind(network, arrays, 0)[0].forward()[0])

    def backward(self, network, arrays, upstream):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        executor, names = self._bind(network, arrays, len(arrays))
        output = self._get(executor.forward(is_train=True)[0])
        executor.backward(self._put(upstream))
        return [output] + [self._get(executor.grad_dict[name]) for name in names]

    def descend(self, loss, batches, weights, rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        executor, names = self._bind(loss, list(batches[0]) + list(weights), len(weights))
        losses = []
        for batch in batches:
            for name, array in zip(names, batch):
                self.arrays[name][:] = array
            losses.append(float(self._get(executor.forward(is_train=True)[0])[0]))
            executor.backward(self.nd.ones((1,), self.context))
            for name in names[len(batch) :]:
                weight = self.arrays[name]
                self.nd.sgd_update(weight, executor.grad_dict[name], lr=rate, out=weight)
        return losses

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        """A store of this kind adds on the GPUs what is pushed to one key."""
        parts = [self.nd.array(array, self.place(rank)) for rank, array in enumerate(arrays)]
        sums = [self.nd.zeros(part.shape, part.context) for part in parts]
        store = self.mxnet.kv.create("device")
        store.init(0, sums[0])
        store.push(0, parts)
        store.pull(0, out=sums)
        return {str(total.context): self._get(total) for total in sums}

    def uses_cudnn(self):
        # type: () -> Optional[bool]
        """It tells only whether it was built with cuDNN, and that from 1.5 on."""
        Adapter.uses_cudnn(self)
        runtime = getattr(self.mxnet, "runtime", None)
        return False if runtime and not runtime.Features().is_enabled("CUDNN") else None


QUICK = workloads(MXNet, TRAINING + ("elementwise",))
FULL = QUICK + workloads(MXNet, ["batchnorm", "allreduce"])
