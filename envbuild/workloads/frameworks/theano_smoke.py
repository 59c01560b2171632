"""Probe Theano 0.9 or 1.0 and run the workloads on it. Theano uses a GPU through pygpu."""

import os
import re
import sys

from .. import networks
from ..adapter import Adapter
from ..isolation import Skip
from ..probes import distributions, library_versions, loaded_libraries
from ..workload_lists import TRAINING, workloads
from . import nvrtc

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Optional, Sequence

    from ..adapter import Network

# Nothing is preloaded, because Theano chooses its device when it is imported.
PRELOAD = ()
# Every operation is compiled with g++ on its first use.
TIME_LIMIT = 900
# Every CUDA from 7.5 to 11 can compile for this capability.
CAPABILITY = "5.2"

# These operations must run on the requested device. Theano may leave minor ones on the CPU.
_HEAVY_OPERATION = re.compile(r"Dot|Gemm|Conv|Corr|BatchNorm")
# libgpuarray opens these by their names without a version.
_NVRTC, _CUBLAS = "libnvrtc.so", "libcublas.so"
_KERNEL_SOURCE = """
extern "C" __global__ void elu(float* values, int count) {
    int i = blockDim.x * blockIdx.x + threadIdx.x;
    if (i < count && values[i] < 0) values[i] = expm1f(values[i]);
}
"""


def _import_theano(device):
    # type: (str) -> Any
    """Import Theano, set up to compute in float32 on ``device``, which is "cpu" or "gpu".

    Every other setting in the image's Theano configuration still applies.
    """
    flags = "device=%s,floatX=float32" % ("cuda0" if device == "gpu" else "cpu")
    os.environ["THEANO_FLAGS"] = os.environ.get("THEANO_FLAGS", "") + "," + flags
    import theano

    return theano


def describe():
    # type: () -> Dict[str, Any]
    """Import Theano, and return its version and the libraries that it loads on a GPU."""
    theano = _import_theano("cpu")
    # Load the cuDNN that Theano would link against, so that it is reported among the loaded
    # libraries. Errors are ignored here, because compile_for reports a missing cuDNN.
    cudnn = os.path.join(getattr(theano.config.dnn, "library_path", ""), "libcudnn.so")
    loaded_libraries.find_load_errors(sonames=[cudnn if os.path.isfile(cudnn) else "libcudnn.so"])
    return {
        "version": theano.__version__,
        # Theano cannot use a GPU without pygpu.
        "cpu_only": not distributions.find_on_import_path("pygpu"),
        "sonames": [_NVRTC, _CUBLAS],
        "openers": [os.path.join(distributions.escape_glob(sys.prefix), "lib/libgpuarray.so")],
    }


def compile_for(capability):
    # type: (str) -> Dict[str, Any]
    """Test Theano's two compilers without a GPU.

    First compile a kernel with NVRTC, as Theano's GPU backend (libgpuarray) does. Then let Theano
    compile a program and link it against cuDNN.
    """
    target = capability.replace(".", "")
    ptx = nvrtc.compile_kernel(_NVRTC, _KERNEL_SOURCE, ["-arch", "compute_" + target], "PTX")
    if (".target sm_" + target).encode() not in ptx:
        raise RuntimeError("NVRTC produced no PTX for sm_" + target)
    _import_theano("cpu")
    # Import pygpu directly, because Theano hides the reason if that fails.
    import pygpu
    from theano.gpuarray import dnn

    if not dnn.dnn_present():
        raise RuntimeError(dnn.dnn_present.msg)
    # version() compares cuDNN's header with its library. _dnn_lib() finds the library again, in
    # the way that Theano does when it starts a GPU.
    cudnn_number = dnn.version()
    dnn._dnn_lib()
    cudnn_summary = "Theano compiled against cuDNN %s" % library_versions.format_cudnn_version(
        cudnn_number
    )
    summary = "NVRTC compiled a kernel for sm_%s; %s" % (target, cudnn_summary)
    return {"summary": summary, "compiler": "NVRTC", "also": cudnn_summary}


def _list_operation_names(function):
    # type: (Any) -> List[str]
    return [type(node.op).__name__ for node in function.maker.fgraph.apply_nodes]


class TheanoAdapter(Adapter):
    """Runs networks with Theano.

    Theano silently leaves on the CPU any operation that it cannot move to the GPU, so the adapter
    reads the devices from each compiled graph.
    """

    def __init__(self, device):
        # type: (str) -> None
        Adapter.__init__(self, device)
        self.theano = _import_theano(device)
        from theano import tensor
        from theano.tensor.signal import pool

        self.tensor, self.pooling = tensor, pool
        self.tanh, self.total = tensor.tanh, tensor.sum
        self.elu, self.log_softmax = tensor.nnet.elu, tensor.nnet.logsoftmax

    def _skip_float16_on_cpu(self, tensor):
        # type: (Any) -> None
        if self.device == "cpu" and tensor.dtype == "float16":
            raise Skip("on the CPU Theano has no code of its own for float16")

    def matmul(self, left, right):
        # type: (Any, Any) -> Any
        """Multiply two matrices."""
        self._skip_float16_on_cpu(left)
        return self.tensor.dot(left, right)

    def conv(self, images, filters, padding):
        # type: (Any, Any, int) -> Any
        """Convolve the images with the filters. ``padding`` is 0 or 1."""
        self._skip_float16_on_cpu(images)
        convolve = self.tensor.nnet.conv3d if filters.ndim == 5 else self.tensor.nnet.conv2d
        mode = "half" if padding else "valid"
        return convolve(images, filters, border_mode=mode, filter_flip=False)

    def pool(self, images):
        # type: (Any) -> Any
        """Take the maximum of each 2x2 block."""
        return self.pooling.pool_2d(images, (2, 2), ignore_border=True)

    def flatten(self, images, width):
        # type: (Any, int) -> Any
        """Reshape each image into a row of ``width`` values."""
        return images.flatten(2)

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (Any, Any, Any, Any, Any, float) -> Any
        """Normalise each channel with the given statistics."""
        rows = [row.dimshuffle("x", 0, "x", "x") for row in (scale, shift, mean, variance)]
        normalise = self.tensor.nnet.bn.batch_normalization_test
        return normalise(images, *rows, axes="spatial", epsilon=epsilon)

    def _create_input_symbols(self, arrays):
        # type: (Sequence[Any]) -> List[Any]
        symbols = []
        for array in arrays:
            broadcastable = (False,) * array.ndim
            symbol_type = self.tensor.TensorType(array.dtype.name, broadcastable)
            symbols.append(symbol_type())
        return symbols

    def _compile(self, inputs, outputs, updates=None):
        # type: (Sequence[Any], Any, Any) -> Any
        """Compile and return a Theano function. The arguments are those of ``theano.function``.

        Also record the devices on which Theano placed the matrix products, convolutions and batch
        normalisations. If there are none of those, record the devices of the elementwise
        operations.
        """
        function = self.theano.function(inputs, outputs, updates=updates)
        names = _list_operation_names(function)
        main_names = [name for name in names if _HEAVY_OPERATION.search(name)]
        if not main_names:
            main_names = [name for name in names if "Elemwise" in name]
        for name in main_names:
            self.record_device(name.startswith("Gpu"))
        return function

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        """Run a network on the arrays, and return its output."""
        inputs = self._create_input_symbols(arrays)
        function = self._compile(inputs, network(self, *inputs))
        return function(*arrays)

    def backward(self, network, arrays, output_gradient):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        """Backpropagate ``output_gradient``. Return the output, then each input's gradient."""
        inputs = self._create_input_symbols(arrays)
        gradient_symbols = self._create_input_symbols([output_gradient])
        output = network(self, *inputs)
        gradients = self.theano.grad(None, inputs, known_grads={output: gradient_symbols[0]})
        function = self._compile(gradient_symbols + inputs, [output] + gradients)
        return list(function(output_gradient, *arrays))

    def train(self, loss, batches, weights, learning_rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        """Take one step of gradient descent on each batch, and return the losses."""
        inputs = self._create_input_symbols(batches[0])
        shared = [self.theano.shared(array) for array in weights]
        value = loss(self, *(inputs + shared))
        gradients = self.theano.grad(value, shared)
        updates = [
            (old, old - learning_rate * gradient) for old, gradient in zip(shared, gradients)
        ]
        step = self._compile(inputs, value, updates)
        return [float(step(*batch)) for batch in batches]

    def uses_cudnn(self):
        # type: () -> Optional[bool]
        """Compile a convolution, and return whether the compiled graph uses cuDNN.

        Return False if the graph uses Theano's own convolution instead, and None if neither kind of
        convolution is found in it.
        """
        from .. import reference

        inputs = self._create_input_symbols(reference.conv_problem()[:2])
        function = self._compile(inputs, networks.same_conv(self, *inputs))
        names = _list_operation_names(function)
        if any(name.startswith("GpuDnnConv") for name in names):
            return True
        return False if any("CorrMM" in name for name in names) else None

    def keras(self):
        # type: () -> Any
        """Return the Keras module, set up to use this framework."""
        if not distributions.find_on_import_path("keras"):
            raise Skip("Keras is not installed")
        os.environ["KERAS_BACKEND"] = "theano"
        import keras

        return keras

    def predict(self, model, inputs):
        # type: (Any, Any) -> Any
        """Return a Keras model's output for the inputs."""
        function = self._compile(model.inputs, model.outputs[0])
        return function(inputs)


QUICK = workloads(TheanoAdapter, TRAINING + ("keras",))
FULL = QUICK + workloads(TheanoAdapter, ["batchnorm"])
