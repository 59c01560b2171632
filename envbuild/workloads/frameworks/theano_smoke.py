"""Theano's adapter, for 0.9 and 1.0. On a GPU it works through pygpu."""

import os
import re
import sys

from .. import networks
from ..adapter import TRAINING, Adapter, workloads
from ..isolation import Skip
from ..probes import distributions, loaded_libraries
from . import nvrtc

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Optional, Sequence

    from ..adapter import Network

# It reads its device when it is imported.
PRELOAD = ()
# Every operation is compiled with g++ on its first use.
TIME_LIMIT = 900
# One that every CUDA from 7.5 to 11 knows.
CAPABILITY = "5.2"

_HEAVY = re.compile(r"Dot|Gemm|Conv|Corr|BatchNorm")
# libgpuarray opens these under their bare names.
_NVRTC, _CUBLAS = "libnvrtc.so", "libcublas.so"
_SOURCE = """
extern "C" __global__ void elu(float* values, int count) {
    int i = blockDim.x * blockIdx.x + threadIdx.x;
    if (i < count && values[i] < 0) values[i] = expm1f(values[i]);
}
"""


def _import(device):
    # type: (str) -> Any
    """Theano, with the image's settings but for the device and the precision."""
    flags = "device=%s,floatX=float32" % ("cuda0" if device == "gpu" else "cpu")
    os.environ["THEANO_FLAGS"] = os.environ.get("THEANO_FLAGS", "") + "," + flags
    import theano

    return theano


def describe():
    # type: () -> Dict[str, Any]
    theano = _import("cpu")
    # The cuDNN that it would link against. If there is none, compiling will say so.
    cudnn = os.path.join(getattr(theano.config.dnn, "library_path", ""), "libcudnn.so")
    loaded_libraries.unmet((), [cudnn if os.path.isfile(cudnn) else "libcudnn.so"])
    return {
        "version": theano.__version__,
        # pygpu is its only way to a GPU.
        "cpu_only": not distributions.locate("pygpu"),
        "sonames": [_NVRTC, _CUBLAS],
        "openers": [os.path.join(distributions.literal(sys.prefix), "lib/libgpuarray.so")],
    }


def compile_for(capability):
    # type: (str) -> Dict[str, Any]
    """Compile a kernel as libgpuarray does, and let Theano compile and link against cuDNN."""
    target = capability.replace(".", "")
    ptx = nvrtc.compile_kernel(_NVRTC, _SOURCE, ["-arch", "compute_" + target], "PTX")
    if (".target sm_" + target).encode() not in ptx:
        raise RuntimeError("NVRTC produced no PTX for sm_" + target)
    _import("cpu")
    # Theano hides why pygpu does not import.
    import pygpu
    from theano.gpuarray import dnn

    if not dnn.dnn_present():
        raise RuntimeError(dnn.dnn_present.msg)
    # The first compares cuDNN's header with its library. The second finds the library once more,
    # in the way that Theano does when it starts a GPU.
    number = dnn.version()
    dnn._dnn_lib()
    also = "Theano compiled against cuDNN %s" % loaded_libraries.cudnn_release(number)
    summary = "NVRTC compiled a kernel for sm_%s; %s" % (target, also)
    return {"summary": summary, "compiler": "NVRTC", "also": also}


def _operations(function):
    # type: (Any) -> List[str]
    return [type(node.op).__name__ for node in function.maker.fgraph.apply_nodes]


class Theano(Adapter):
    """It leaves on the CPU whatever it cannot move, so each compiled graph is read."""

    def __init__(self, device):
        # type: (str) -> None
        Adapter.__init__(self, device)
        self.theano = _import(device)
        from theano import tensor
        from theano.tensor.signal import pool

        self.tensor, self.pooling = tensor, pool
        self.tanh, self.total = tensor.tanh, tensor.sum
        self.elu, self.log_softmax = tensor.nnet.elu, tensor.nnet.logsoftmax

    def _refuse_float16(self, tensor):
        # type: (Any) -> None
        if self.device == "cpu" and tensor.dtype == "float16":
            raise Skip("on the CPU Theano has no code of its own for float16")

    def matmul(self, left, right):
        # type: (Any, Any) -> Any
        self._refuse_float16(left)
        return self.tensor.dot(left, right)

    def conv(self, images, filters, padding):
        # type: (Any, Any, int) -> Any
        self._refuse_float16(images)
        convolve = self.tensor.nnet.conv3d if filters.ndim == 5 else self.tensor.nnet.conv2d
        mode = "half" if padding else "valid"
        return convolve(images, filters, border_mode=mode, filter_flip=False)

    def pool(self, images):
        # type: (Any) -> Any
        return self.pooling.pool_2d(images, (2, 2), ignore_border=True)

    def flatten(self, images, width):
        # type: (Any, int) -> Any
        return images.flatten(2)

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (Any, Any, Any, Any, Any, float) -> Any
        rows = [row.dimshuffle("x", 0, "x", "x") for row in (scale, shift, mean, variance)]
        normalise = self.tensor.nnet.bn.batch_normalization_test
        return normalise(images, *rows, axes="spatial", epsilon=epsilon)

    def _inputs(self, arrays):
        # type: (Sequence[Any]) -> List[Any]
        return [self.tensor.TensorType(a.dtype.name, (False,) * a.ndim)() for a in arrays]

    def _compile(self, inputs, outputs, updates=None):
        # type: (Sequence[Any], Any, Any) -> Any
        function = self.theano.function(inputs, outputs, updates=updates)
        names = _operations(function)
        heavy = [name for name in names if _HEAVY.search(name)]
        for name in heavy or [name for name in names if "Elemwise" in name]:
            self.saw(name.startswith("Gpu"))
        return function

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        inputs = self._inputs(arrays)
        return self._compile(inputs, network(self, *inputs))(*arrays)

    def backward(self, network, arrays, upstream):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        inputs, back = self._inputs(arrays), self._inputs([upstream])
        output = network(self, *inputs)
        gradients = self.theano.grad(None, inputs, known_grads={output: back[0]})
        return list(self._compile(back + inputs, [output] + gradients)(upstream, *arrays))

    def descend(self, loss, batches, weights, rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        inputs, shared = self._inputs(batches[0]), [self.theano.shared(w) for w in weights]
        value = loss(self, *(inputs + shared))
        slopes = self.theano.grad(value, shared)
        updates = [(old, old - rate * slope) for old, slope in zip(shared, slopes)]
        step = self._compile(inputs, value, updates)
        return [float(step(*batch)) for batch in batches]

    def uses_cudnn(self):
        # type: () -> Optional[bool]
        """The compiled graph holds either cuDNN's operation or Theano's own."""
        from .. import reference

        inputs = self._inputs(reference.conv_problem()[:2])
        names = _operations(self._compile(inputs, networks.same_conv(self, *inputs)))
        if any(name.startswith("GpuDnnConv") for name in names):
            return True
        return False if any("CorrMM" in name for name in names) else None

    def keras(self):
        # type: () -> Any
        if not distributions.locate("keras"):
            raise Skip("Keras is not installed")
        os.environ["KERAS_BACKEND"] = "theano"
        import keras

        return keras

    def predict(self, model, inputs):
        # type: (Any, Any) -> Any
        return self._compile(model.inputs, model.outputs[0])(inputs)


QUICK = workloads(Theano, TRAINING + ("keras",))
FULL = QUICK + workloads(Theano, ["batchnorm"])
