"""TensorFlow's adapter: graphs and sessions for 1.x, eager execution for 2.x."""

import operator
import os
import re

from .. import networks
from ..adapter import TRAINING, Adapter, workloads
from ..isolation import Skip
from ..probes import distributions

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Optional, Sequence

    from ..adapter import Network, Spellings

PRELOAD = ("tensorflow",)
EXTENSIONS_LINK = r"libtensorflow_(framework|cc)\.so"
EXTENSIONS_CALL = r"_Z[A-Z]*NK?(10tensorflow|3tsl|4absl)|TF_"

_HEAVY = re.compile(r"MatMul|Conv[23]D|BatchNorm")
_LIGHT = re.compile(r"(Relu|Softmax|Exp|Sum|Mean|Add|AddV2|Mul)$")
_OPENED = ("cudart", "cublas", "cufft", "cusolver", "cusparse", "cudnn")


def describe():
    # type: () -> Dict[str, Any]
    import tensorflow

    config = _cuda_config() or config_from(_build_notes())
    built_for = config.get("CUDA", "")
    return {
        "version": tensorflow.__version__,
        "cpu_only": not tensorflow.test.is_built_with_cuda(),
        "cuda": built_for if "." in built_for else None,
        "sonames": sonames(config),
        "openers": ["tensorflow*/libtensorflow_framework.so*"],
        "built_with_cudnn": _built_with_cudnn(),
    }


def _macros(header, pattern):
    # type: (str, str) -> Dict[str, str]
    """The macros that match, from the first of the wheel's headers of this name that has any."""
    for wheel, _, metadata in distributions.distributions():
        is_own = re.match("tensorflow|tf-nightly", wheel)
        for path, _ in distributions.recorded_files(metadata) if is_own else ():
            path = os.path.join(os.path.dirname(metadata), path)
            # Images are often slimmed of headers.
            if re.search(header, path) and os.path.isfile(path):
                with open(path) as file:
                    found = re.findall("#define " + pattern, file.read())
                if found:
                    return dict(found)
    return {}


def _cuda_config():
    # type: () -> Dict[str, str]
    """The TF_*_VERSION macros that the wheel was compiled with."""
    return _macros(r"/cuda_config\.h$", r'TF_(\w+)_VERSION "([\d.]+)"')


def _build_notes():
    # type: () -> str
    """What is left to tell its CUDA where the headers were removed."""
    paths = distributions.locate("tensorflow*/python/platform/build_info.py")
    texts = []
    for path in paths + distributions.locate("tensorflow*.dist-info/METADATA"):
        with open(path, "rb") as file:
            texts.append(file.read().decode("ascii", "ignore"))
    return "\n".join(texts)


def config_from(notes):
    # type: (str) -> Dict[str, str]
    """The macros for the runtime, cuBLAS and cuDNN, from build_info.py or the requirements."""
    cuda = re.search(r"(?:cuda_version\w*\W+|nvidia-cublas-cu)(\d+)(\.\d+)?", notes)
    cudnn = re.search(r"(?:cudnn_version\w*\W+|nvidia-cudnn-cu\d+\b.*?[>=]=)(\d+)", notes)
    if not cuda or not cudnn:
        return {}
    major, series = cuda.group(1), cuda.group(1) + (cuda.group(2) or "")
    runtime = series if int(major) < 11 else {"11": "11.0"}.get(major, major)
    cublas = series if int(major) < 10 or series == "10.0" else major
    return {"CUDART": str(runtime), "CUBLAS": str(cublas), "CUDNN": str(cudnn.group(1))}


def _built_with_cudnn():
    # type: () -> Optional[str]
    found = _macros(r"/cudnn(_version)?\.h$", r"CUDNN_(MAJOR|MINOR) (\d+)")
    return "%(MAJOR)s.%(MINOR)s" % found if len(found) == 2 else None


def sonames(config):
    # type: (Dict[str, str]) -> List[str]
    """The libraries that TensorFlow opens when it finds a GPU. If one fails, it uses the CPU."""
    # Older releases have one number for the runtime and one for all the mathematical libraries.
    shared = {"cudart": "CUDA", "cudnn": "CUDNN"}
    numbers = (
        (name, config.get(name.upper()) or config.get(shared.get(name, "CUDA_LIB")))
        for name in _OPENED
    )
    return ["lib%s.so.%s" % (name, number) for name, number in numbers if number]


class TensorFlow(Adapter):
    """The operations. On the CPU they take channels last only."""

    no_float16 = r"No OpKernel was registered|No registered '\w+' OpKernel|not find.* device for"

    def __init__(self, device):
        # type: (str) -> None
        if device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        import tensorflow as tf

        Adapter.__init__(self, device)
        self.tf, self.place = tf, "/device:%s:0" % device.upper()
        self.matmul, self.tanh, self.total = tf.matmul, tf.tanh, tf.reduce_sum
        self.elu, self.log_softmax = tf.nn.elu, tf.nn.log_softmax

    def _channels_last(self, operation, images):
        # type: (Any, Any) -> Any
        space = list(range(2, len(images.shape)))
        output = operation(self.tf.transpose(images, [0] + space + [1]))
        return self.tf.transpose(output, [0, space[-1]] + [axis - 1 for axis in space])

    def conv(self, images, filters, padding):
        # type: (Any, Any, int) -> Any
        rank, mode = len(filters.shape), "SAME" if padding else "VALID"
        convolve = self.tf.nn.conv3d if rank == 5 else self.tf.nn.conv2d
        filters = self.tf.transpose(filters, list(range(2, rank)) + [1, 0])
        return self._channels_last(lambda x: convolve(x, filters, [1] * rank, mode), images)

    def pool(self, images):
        # type: (Any) -> Any
        size = [1, 2, 2, 1]
        return self._channels_last(lambda x: self.tf.nn.max_pool(x, size, size, "VALID"), images)

    def flatten(self, images, width):
        # type: (Any, int) -> Any
        return self.tf.reshape(images, [-1, width])

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (Any, Any, Any, Any, Any, float) -> Any
        fused = getattr(self.tf.compat, "v1", self.tf).nn.fused_batch_norm
        return self._channels_last(
            lambda x: fused(x, scale, shift, mean, variance, epsilon, is_training=False)[0], images
        )

    def other_products(self):
        # type: () -> Spellings
        spellings = [("tf.einsum", lambda _, *pair: self.tf.einsum("ij,jk->ik", *pair))]  # type: Spellings
        if hasattr(self.tf.Tensor, "__matmul__"):
            spellings.append(("the @ operator", networks.at_operator))
        return spellings

    def other_convolutions(self):
        # type: () -> Spellings
        def general(_, images, filters):
            # type: (Any, Any, Any) -> Any
            taps, convolve = self.tf.transpose(filters, [2, 3, 1, 0]), self.tf.nn.convolution
            return self._channels_last(lambda x: convolve(x, taps, padding="SAME"), images)

        return [("tf.nn.convolution", general)]

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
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
        return int(self.tf.config.experimental.get_memory_info("GPU:0")["peak"])

    def keras(self):
        # type: () -> Any
        os.environ["KERAS_BACKEND"] = "tensorflow"
        if not distributions.locate("keras"):
            return self.tf.keras
        import keras

        # Keras 2.5 to 2.8 comes with TensorFlow, and has its public names only under tf.keras.
        return keras if hasattr(keras.optimizers, "SGD") else self.tf.keras


class Eager(TensorFlow):
    """With soft placement off, an operation runs where it is told to, or raises."""

    def __init__(self, device):
        # type: (str) -> None
        TensorFlow.__init__(self, device)
        self.tf.config.set_soft_device_placement(False)

    def _put(self, arrays):
        # type: (Sequence[Any]) -> List[Any]
        return [self.tf.constant(array) for array in arrays]

    def _get(self, tensor):
        # type: (Any) -> Any
        self.saw("GPU:" in tensor.backing_device)
        return tensor.numpy()

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        with self.tf.device(self.place):
            return self._get(network(self, *self._put(arrays)))

    def backward(self, network, arrays, upstream):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        with self.tf.device(self.place):
            tensors = self._put(arrays)
            with self.tf.GradientTape() as tape:
                tape.watch(tensors)
                output = network(self, *tensors)
            gradients = tape.gradient(output, tensors, self.tf.constant(upstream))
        return [self._get(tensor) for tensor in [output] + gradients]

    def descend(self, loss, batches, weights, rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        losses = []
        with self.tf.device(self.place):
            variables = [self.tf.Variable(array) for array in weights]
            for batch in batches:
                with self.tf.GradientTape() as tape:
                    value = loss(self, *(self._put(batch) + variables))
                for variable, gradient in zip(variables, tape.gradient(value, variables)):
                    variable.assign_sub(rate * gradient)
                losses.append(float(self._get(value)))
        return losses

    def predict(self, model, inputs):
        # type: (Any, Any) -> Any
        output = self.forward(lambda _, tensor: model(tensor), [inputs])
        # Keras feeds its training loop with operations that only the CPU has.
        self.tf.config.set_soft_device_placement(True)
        return output

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        tf = self.tf
        # A strategy keeps its books with operations that only the CPU has.
        tf.config.set_soft_device_placement(True)
        found = tf.config.experimental.list_logical_devices(self.device.upper())
        if len(found) < len(arrays):
            raise Skip("TensorFlow uses only %d of the %d GPUs" % (len(found), len(arrays)))
        strategy = tf.distribute.MirroredStrategy([place.name for place in found[: len(arrays)]])
        # The replicas start one after another.
        waiting = list(arrays)

        def replica():
            # type: () -> Any
            own, context = tf.identity(waiting.pop()), tf.distribute.get_replica_context()
            return context.all_reduce(tf.distribute.ReduceOp.SUM, own)

        run = getattr(strategy, "run", None) or strategy.experimental_run_v2
        sums = strategy.experimental_local_results(run(replica))
        return {total.backing_device: self._get(total) for total in sums}


class Graph(TensorFlow):
    """The session places each operation, and then says where it ran."""

    def __init__(self, device):
        # type: (str) -> None
        TensorFlow.__init__(self, device)
        self.session = self.tf.Session()

    def _inputs(self, arrays):
        # type: (Sequence[Any]) -> List[Any]
        return [self.tf.placeholder(array.dtype.name, array.shape) for array in arrays]

    def _run(self, wanted, inputs, arrays):
        # type: (Any, Sequence[Any], Sequence[Any]) -> Any
        options, log = self.tf.RunOptions(output_partition_graphs=True), self.tf.RunMetadata()
        results = self.session.run(wanted, dict(zip(inputs, arrays)), options, log)
        nodes = [node for graph in log.partition_graphs for node in graph.node]
        heavy = [node for node in nodes if _HEAVY.search(node.op)]
        for node in heavy or [node for node in nodes if _LIGHT.match(node.op)]:
            self.saw("GPU:" in node.device.upper())
        return results

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        inputs = self._inputs(arrays)
        return self._run(network(self, *inputs), inputs, arrays)

    def backward(self, network, arrays, upstream):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        inputs = self._inputs(arrays)
        output = network(self, *inputs)
        gradients = self.tf.gradients(output, inputs, self.tf.constant(upstream))
        return list(self._run([output] + gradients, inputs, arrays))

    def descend(self, loss, batches, weights, rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        inputs = self._inputs(batches[0])
        value = loss(self, *(inputs + [self.tf.Variable(array) for array in weights]))
        step = self.tf.train.GradientDescentOptimizer(rate).minimize(value)
        self.session.run(self.tf.global_variables_initializer())
        return [float(self._run([value, step], inputs, batch)[0]) for batch in batches]

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        raise Skip("it is run from TensorFlow 2 on")

    def keras(self):
        # type: () -> Any
        library = TensorFlow.keras(self)
        library.backend.set_session(self.session)
        return library

    def predict(self, model, inputs):
        # type: (Any, Any) -> Any
        return self._run(model.output, [model.input], [inputs])


def _adapter(device):
    # type: (str) -> Adapter
    import tensorflow

    return Graph(device) if tensorflow.__version__.startswith("1.") else Eager(device)


QUICK = workloads(_adapter, TRAINING + ("keras", "elementwise"))
FULL = QUICK + workloads(_adapter, ["batchnorm", "allreduce"])
