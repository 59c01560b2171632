"""Probe TensorFlow and run the workloads on it, in sessions for 1.x and eagerly for 2.x."""

import operator
import os
import re

from .. import networks
from ..adapter import Adapter
from ..isolation import Skip
from ..probes import distributions
from ..workload_lists import TRAINING, workloads

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Optional, Sequence

    from ..adapter import NamedNetworks, Network

PRELOAD = ("tensorflow",)
EXTENSIONS_LINK = r"libtensorflow_(framework|cc)\.so"
EXTENSIONS_CALL = r"_Z[A-Z]*NK?(10tensorflow|3tsl|4absl)|TF_"

# The heavy operations must run on the requested device. If a graph has no heavy operation, the
# light operations must run on that device instead.
_HEAVY_OPERATION = re.compile(r"MatMul|Conv[23]D|BatchNorm")
_LIGHT_OPERATION = re.compile(r"(Relu|Softmax|Exp|Sum|Mean|Add|AddV2|Mul)$")
_OPENED_LIBRARIES = ("cudart", "cublas", "cufft", "cusolver", "cusparse", "cudnn")


def describe():
    # type: () -> Dict[str, Any]
    """Import TensorFlow, and return its version and the libraries that it loads on a GPU."""
    import tensorflow

    versions = _read_header_macros(r"/cuda_config\.h$", r'TF_(\w+)_VERSION "([\d.]+)"')
    if not versions:
        # Images often have their headers removed to save space.
        versions = parse_library_versions(_read_build_info())
    cuda_version = versions.get("CUDA", "")
    return {
        "version": tensorflow.__version__,
        "cpu_only": not tensorflow.test.is_built_with_cuda(),
        "cuda": cuda_version if "." in cuda_version else None,
        "sonames": list_opened_sonames(versions),
        "openers": ["tensorflow*/libtensorflow_framework.so*"],
        "built_with_cudnn": _read_cudnn_build_version(),
    }


def _read_header_macros(path_pattern, macro_pattern):
    # type: (str, str) -> Dict[str, str]
    """Read ``#define`` macros from a C header that is installed with TensorFlow.

    Use the first header whose path matches ``path_pattern`` and that has a macro matching
    ``macro_pattern``. The two groups of ``macro_pattern`` give the keys and values of the result.
    """
    for package, _, dist_info in distributions.list_wheels():
        if not package.startswith(("tensorflow", "tf-nightly")):
            continue
        for relative_path, _size in distributions.read_wheel_files(dist_info):
            path = os.path.join(os.path.dirname(dist_info), relative_path)
            if not re.search(path_pattern, path) or not os.path.isfile(path):
                continue
            with open(path) as file:
                macros = re.findall("#define " + macro_pattern, file.read())
            if macros:
                return dict(macros)
    return {}


def _read_build_info():
    # type: () -> str
    """Return the text of TensorFlow's build_info.py and of its wheel's METADATA."""
    paths = distributions.find_on_import_path("tensorflow*/python/platform/build_info.py")
    paths += distributions.find_on_import_path("tensorflow*.dist-info/METADATA")
    texts = []
    for path in paths:
        with open(path, "rb") as file:
            texts.append(file.read().decode("ascii", "ignore"))
    return "\n".join(texts)


def parse_library_versions(build_info):
    # type: (str) -> Dict[str, str]
    """Work out which sonames of the CUDA runtime, cuBLAS and cuDNN a TensorFlow build needs.

    ``build_info`` is the text of TensorFlow's build_info.py, or of its wheel's requirements. The
    result has the version at the end of each soname, as in
    ``{"CUDART": "11.0", "CUBLAS": "11", "CUDNN": "8"}``. These keys match the macros in
    TensorFlow's cuda_config.h.
    """
    cuda = re.search(r"(?:cuda_version\w*\W+|nvidia-cublas-cu)(\d+)(\.\d+)?", build_info)
    cudnn = re.search(r"(?:cudnn_version\w*\W+|nvidia-cudnn-cu\d+\b.*?[>=]=)(\d+)", build_info)
    if not cuda or not cudnn:
        return {}
    major = cuda.group(1)
    major_and_minor = major + (cuda.group(2) or "")

    if int(major) < 11:
        runtime = major_and_minor
    elif major == "11":
        runtime = "11.0"  # Every CUDA 11 has libcudart.so.11.0.
    else:
        runtime = major
    # From CUDA 10.1 on, cuBLAS has only the major version in its soname.
    cublas = major_and_minor if int(major) < 10 or major_and_minor == "10.0" else major
    return {"CUDART": str(runtime), "CUBLAS": str(cublas), "CUDNN": str(cudnn.group(1))}


def _read_cudnn_build_version():
    # type: () -> Optional[str]
    macros = _read_header_macros(r"/cudnn(_version)?\.h$", r"CUDNN_(MAJOR|MINOR) (\d+)")
    if "MAJOR" in macros and "MINOR" in macros:
        return "%(MAJOR)s.%(MINOR)s" % macros
    return None


def list_opened_sonames(versions):
    # type: (Dict[str, str]) -> List[str]
    """Return the sonames of the CUDA libraries that TensorFlow opens to use a GPU.

    If any of them fails to load, TensorFlow falls back to the CPU. ``versions`` gives the number at
    the end of each soname: for example, ``{"CUBLAS": "11"}`` gives libcublas.so.11.
    """
    sonames = []
    for name in _OPENED_LIBRARIES:
        # Older releases have one version for the runtime and one for all the maths libraries.
        older_key = {"cudart": "CUDA", "cudnn": "CUDNN"}.get(name, "CUDA_LIB")
        version = versions.get(name.upper()) or versions.get(older_key)
        if version:
            sonames.append("lib%s.so.%s" % (name, version))
    return sonames


class TensorFlowAdapter(Adapter):
    """The operations that the adapters for TensorFlow 1 and 2 share."""

    no_float16_error = (
        r"No OpKernel was registered|No registered '\w+' OpKernel|not find.* device for"
    )

    def __init__(self, device):
        # type: (str) -> None
        if device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        import tensorflow as tf

        Adapter.__init__(self, device)
        self.tf = tf
        self.device_name = "/device:%s:0" % device.upper()
        self.matmul, self.tanh, self.total = tf.matmul, tf.tanh, tf.reduce_sum
        self.elu, self.log_softmax = tf.nn.elu, tf.nn.log_softmax

    def _apply_channels_last(self, operation, images):
        # type: (Any, Any) -> Any
        """Transpose the images to channels-last, apply an operation, and transpose the result back.

        On the CPU, TensorFlow supports only the channels-last layout.
        """
        spatial_axes = list(range(2, len(images.shape)))
        to_channels_last = [0] + spatial_axes + [1]
        to_channels_first = [0, spatial_axes[-1]] + [axis - 1 for axis in spatial_axes]
        output = operation(self.tf.transpose(images, to_channels_last))
        return self.tf.transpose(output, to_channels_first)

    def conv(self, images, filters, padding):
        # type: (Any, Any, int) -> Any
        """Convolve the images with the filters. ``padding`` is 0 or 1."""
        rank = len(filters.shape)
        mode = "SAME" if padding else "VALID"
        convolve = self.tf.nn.conv3d if rank == 5 else self.tf.nn.conv2d
        # TensorFlow's filters have the spatial axes first, then the inputs, then the outputs.
        filters = self.tf.transpose(filters, list(range(2, rank)) + [1, 0])
        return self._apply_channels_last(lambda x: convolve(x, filters, [1] * rank, mode), images)

    def pool(self, images):
        # type: (Any) -> Any
        """Take the maximum of each 2x2 block."""
        size = [1, 2, 2, 1]
        return self._apply_channels_last(
            lambda x: self.tf.nn.max_pool(x, size, size, "VALID"), images
        )

    def flatten(self, images, width):
        # type: (Any, int) -> Any
        """Reshape each image into a row of ``width`` values."""
        return self.tf.reshape(images, [-1, width])

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (Any, Any, Any, Any, Any, float) -> Any
        """Normalise each channel with the given statistics."""
        fused = getattr(self.tf.compat, "v1", self.tf).nn.fused_batch_norm
        return self._apply_channels_last(
            lambda x: fused(x, scale, shift, mean, variance, epsilon, is_training=False)[0], images
        )

    def other_products(self):
        # type: () -> NamedNetworks
        """Return the matrix product functions besides ``matmul``, as (name, function) pairs."""
        products = []  # type: NamedNetworks
        products.append(("tf.einsum", lambda _, *pair: self.tf.einsum("ij,jk->ik", *pair)))
        if hasattr(self.tf.Tensor, "__matmul__"):
            products.append(("the @ operator", networks.at_operator))
        return products

    def other_convolutions(self):
        # type: () -> NamedNetworks
        """Return the convolution functions besides ``conv``, as (name, function) pairs."""

        def general_convolution(_, images, filters):
            # type: (Any, Any, Any) -> Any
            filters = self.tf.transpose(filters, [2, 3, 1, 0])
            convolve = self.tf.nn.convolution
            return self._apply_channels_last(lambda x: convolve(x, filters, padding="SAME"), images)

        return [("tf.nn.convolution", general_convolution)]

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
        """Return the elementwise operations and reductions, by name."""
        return {
            "relu": self.tf.nn.relu,
            "softmax": self.tf.nn.softmax,
            "exp": self.tf.exp,
            "sum": self.tf.reduce_sum,
            "mean": self.tf.reduce_mean,
            "add": operator.add,
            "multiply": operator.mul,
        }

    def peak_gpu_memory(self):
        # type: () -> int
        """Return the most GPU memory that has been in use, in bytes."""
        return int(self.tf.config.experimental.get_memory_info("GPU:0")["peak"])

    def keras(self):
        # type: () -> Any
        """Return the Keras module, set up to use this framework."""
        os.environ["KERAS_BACKEND"] = "tensorflow"
        if not distributions.find_on_import_path("keras"):
            return self.tf.keras
        import keras

        # Keras 2.5 to 2.8 comes with TensorFlow, and has its public names only under tf.keras.
        return keras if hasattr(keras.optimizers, "SGD") else self.tf.keras


class TensorFlowEagerAdapter(TensorFlowAdapter):
    """Runs networks with TensorFlow 2.

    Soft placement is off, so an operation either runs on the requested device or raises an error.
    """

    def __init__(self, device):
        # type: (str) -> None
        TensorFlowAdapter.__init__(self, device)
        self.tf.config.set_soft_device_placement(False)

    def _to_device(self, arrays):
        # type: (Sequence[Any]) -> List[Any]
        return [self.tf.constant(array) for array in arrays]

    def _to_host(self, tensor):
        # type: (Any) -> Any
        self.record_device("GPU:" in tensor.backing_device)
        return tensor.numpy()

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        """Run a network on the arrays, and return its output."""
        with self.tf.device(self.device_name):
            return self._to_host(network(self, *self._to_device(arrays)))

    def backward(self, network, arrays, output_gradient):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        """Backpropagate ``output_gradient``. Return the output, then each input's gradient."""
        with self.tf.device(self.device_name):
            tensors = self._to_device(arrays)
            with self.tf.GradientTape() as tape:
                tape.watch(tensors)
                output = network(self, *tensors)
            gradients = tape.gradient(output, tensors, self.tf.constant(output_gradient))
        return [self._to_host(tensor) for tensor in [output] + gradients]

    def train(self, loss, batches, weights, learning_rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        """Take one step of gradient descent on each batch, and return the losses."""
        losses = []
        with self.tf.device(self.device_name):
            variables = [self.tf.Variable(array) for array in weights]
            for batch in batches:
                with self.tf.GradientTape() as tape:
                    value = loss(self, *(self._to_device(batch) + variables))
                gradients = tape.gradient(value, variables)
                for variable, gradient in zip(variables, gradients):
                    variable.assign_sub(learning_rate * gradient)
                losses.append(float(self._to_host(value)))
        return losses

    def predict(self, model, inputs):
        # type: (Any, Any) -> Any
        """Return a Keras model's output for the inputs."""
        output = self.forward(lambda _, tensor: model(tensor), [inputs])
        # Training comes next, and Keras's input pipeline has operations that run only on the CPU.
        self.tf.config.set_soft_device_placement(True)
        return output

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        """Sum the arrays with MirroredStrategy, and return the sum that each GPU receives."""
        tf = self.tf
        # A distribution strategy has internal operations that run only on the CPU.
        tf.config.set_soft_device_placement(True)
        devices = tf.config.experimental.list_logical_devices(self.device.upper())
        if len(devices) < len(arrays):
            raise Skip("TensorFlow uses only %d of the %d GPUs" % (len(devices), len(arrays)))
        strategy = tf.distribute.MirroredStrategy(
            [device.name for device in devices[: len(arrays)]]
        )
        # The replicas start one after another, so each can take the next array from a list.
        remaining_arrays = list(arrays)

        def run_replica():
            # type: () -> Any
            tensor = tf.identity(remaining_arrays.pop())
            context = tf.distribute.get_replica_context()
            return context.all_reduce(tf.distribute.ReduceOp.SUM, tensor)

        run = getattr(strategy, "run", None) or strategy.experimental_run_v2
        sums = strategy.experimental_local_results(run(run_replica))
        return {total.backing_device: self._to_host(total) for total in sums}


class TensorFlowGraphAdapter(TensorFlowAdapter):
    """Runs networks with TensorFlow 1. The session picks and reports each operation's device."""

    def __init__(self, device):
        # type: (str) -> None
        TensorFlowAdapter.__init__(self, device)
        self.session = self.tf.Session()

    def _create_placeholders(self, arrays):
        # type: (Sequence[Any]) -> List[Any]
        return [self.tf.placeholder(array.dtype.name, array.shape) for array in arrays]

    def _run_session(self, fetches, inputs, arrays):
        # type: (Any, Sequence[Any], Sequence[Any]) -> Any
        """Compute the tensors ``fetches``, feeding ``arrays`` to the placeholders ``inputs``.

        Also record the devices that ran the matrix products, convolutions and batch normalisations.
        If the graph has none of those, record the devices of its simple operations, such as Relu
        and Sum.
        """
        options = self.tf.RunOptions(output_partition_graphs=True)
        metadata = self.tf.RunMetadata()
        results = self.session.run(fetches, dict(zip(inputs, arrays)), options, metadata)
        nodes = [node for graph in metadata.partition_graphs for node in graph.node]
        main_nodes = [node for node in nodes if _HEAVY_OPERATION.search(node.op)]
        if not main_nodes:
            main_nodes = [node for node in nodes if _LIGHT_OPERATION.match(node.op)]
        for node in main_nodes:
            self.record_device("GPU:" in node.device.upper())
        return results

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        """Run a network on the arrays, and return its output."""
        inputs = self._create_placeholders(arrays)
        return self._run_session(network(self, *inputs), inputs, arrays)

    def backward(self, network, arrays, output_gradient):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        """Backpropagate ``output_gradient``. Return the output, then each input's gradient."""
        inputs = self._create_placeholders(arrays)
        output = network(self, *inputs)
        gradients = self.tf.gradients(output, inputs, self.tf.constant(output_gradient))
        return list(self._run_session([output] + gradients, inputs, arrays))

    def train(self, loss, batches, weights, learning_rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        """Take one step of gradient descent on each batch, and return the losses."""
        inputs = self._create_placeholders(batches[0])
        variables = [self.tf.Variable(array) for array in weights]
        value = loss(self, *(inputs + variables))
        step = self.tf.train.GradientDescentOptimizer(learning_rate).minimize(value)
        self.session.run(self.tf.global_variables_initializer())
        losses = []
        for batch in batches:
            batch_loss, _ = self._run_session([value, step], inputs, batch)
            losses.append(float(batch_loss))
        return losses

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        """Raise Skip, because this workload is written only for TensorFlow 2."""
        raise Skip("it needs TensorFlow 2 or later")

    def keras(self):
        # type: () -> Any
        """Return the Keras module, set up to use this framework."""
        library = TensorFlowAdapter.keras(self)
        library.backend.set_session(self.session)
        return library

    def predict(self, model, inputs):
        # type: (Any, Any) -> Any
        """Return a Keras model's output for the inputs."""
        return self._run_session(model.output, [model.input], [inputs])


def _create_adapter(device):
    # type: (str) -> Adapter
    import tensorflow

    if tensorflow.__version__.startswith("1."):
        return TensorFlowGraphAdapter(device)
    return TensorFlowEagerAdapter(device)


QUICK = workloads(_create_adapter, TRAINING + ("keras", "elementwise"))
FULL = QUICK + workloads(_create_adapter, ["batchnorm", "allreduce"])
