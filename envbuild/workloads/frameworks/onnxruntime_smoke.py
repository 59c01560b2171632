"""Probe ONNX Runtime and run the workloads on it. Only inference is tested, not training."""

import functools
import json
import os
import shutil
import tempfile

from ..adapter import Adapter
from ..isolation import Skip
from ..probes import distributions, elf, loader
from ..workload_lists import INFERENCE, workloads
from .onnx_model import OnnxModelBuilder

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Sequence

    from ..adapter import NamedNetworks, Network

PRELOAD = ("onnxruntime",)

_CUDA_PROVIDER = "CUDAExecutionProvider"
_CUDA_PROVIDER_LIBRARY = "onnxruntime/capi/libonnxruntime_providers_cuda.so"
_ELEMENTWISE_OPERATORS = {
    "relu": "Relu",
    "softmax": "Softmax",
    "exp": "Exp",
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "add": "Add",
    "multiply": "Mul",
}


def describe():
    # type: () -> Dict[str, Any]
    """Import ONNX Runtime, and return its version and the libraries that it loads on a GPU."""
    import onnxruntime

    if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return {"version": onnxruntime.__version__, "cpu_only": True}
    advice = "onnxruntime finds CUDA only after a program calls onnxruntime.preload_dlls()"
    return {
        "version": onnxruntime.__version__,
        "plugins": [_CUDA_PROVIDER_LIBRARY],
        "openers": [_CUDA_PROVIDER_LIBRARY],
        "sonames": _list_opened_sonames(),
        "advice": advice if _preload_cuda_if_needed(onnxruntime) else None,
    }


def _list_opened_sonames():
    # type: () -> List[str]
    """List the CUDA libraries that ONNX Runtime opens by name on first use, instead of linking.

    The list has cuDNN's soname in releases that do not link to cuDNN, and is otherwise empty.
    """
    needed = []
    for path in distributions.find_on_import_path(_CUDA_PROVIDER_LIBRARY):
        needed.extend(elf.read_dynamic_entries(path)["needed"])
    links_to_cublas = any(soname.startswith("libcublas.") for soname in needed)
    links_to_cudnn = any("cudnn" in soname for soname in needed)
    return ["libcudnn.so.9"] if links_to_cublas and not links_to_cudnn else []


def _preload_cuda_if_needed(onnxruntime):
    # type: (Any) -> bool
    """Call ``onnxruntime.preload_dlls()`` if the dynamic loader cannot find the CUDA libraries.

    That call loads the libraries from NVIDIA's wheels. Return True if the call was needed, even if
    this release is too old to have ``preload_dlls``.
    """
    paths = distributions.find_on_import_path(_CUDA_PROVIDER_LIBRARY)
    is_needed = any(loader.trace_load_errors(path) for path in paths)
    if not is_needed:
        is_needed = not all(loader.find_library(soname, paths) for soname in _list_opened_sonames())
    if is_needed and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()
    return is_needed


class OnnxRuntimeAdapter(Adapter):
    """Runs networks with ONNX Runtime.

    If a node of the model is not supported on the GPU, ONNX Runtime silently runs it on the CPU. So
    this adapter turns on ONNX Runtime's profiler, which reports the device that ran each node.
    """

    has_gradients = False
    no_float16_error = r"NOT_IMPLEMENTED"

    def __init__(self, device):
        # type: (str) -> None
        import onnxruntime

        Adapter.__init__(self, device)
        if device == "gpu":
            _preload_cuda_if_needed(onnxruntime)
        self.runtime = onnxruntime
        self.model = OnnxModelBuilder()
        # The number of dimensions of each input, by name.
        self.ranks = {}  # type: Dict[str, int]
        self.matmul = functools.partial(self.model.add_node, "MatMul")
        self.tanh = functools.partial(self.model.add_node, "Tanh")
        self.elu = functools.partial(self.model.add_node, "Elu")

    def conv(self, images, filters, padding):
        # type: (str, str, int) -> str
        """Convolve the images with the filters. ``padding`` is 0 or 1."""
        spatial_dimensions = self.ranks[filters] - 2
        pads = [padding, padding] * spatial_dimensions
        return self.model.add_node("Conv", images, filters, pads=pads)

    def pool(self, images):
        # type: (str) -> str
        """Take the maximum of each 2x2 block."""
        return self.model.add_node("MaxPool", images, kernel_shape=[2, 2], strides=[2, 2])

    def flatten(self, images, width):
        # type: (str, int) -> str
        """Reshape each image into a row of ``width`` values."""
        return self.model.add_node("Flatten", images)

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (str, str, str, str, str, float) -> str
        """Normalise each channel with the given statistics."""
        inputs = (images, scale, shift, mean, variance)
        return self.model.add_node("BatchNormalization", *inputs, epsilon=epsilon)

    def other_products(self):
        # type: () -> NamedNetworks
        """Return the matrix product functions besides ``matmul``, as (name, function) pairs."""
        return [("Gemm", lambda _, left, right: self.model.add_node("Gemm", left, right))]

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
        """Return the elementwise operations and reductions, by name."""
        return {
            name: functools.partial(self.model.add_node, op)
            for name, op in _ELEMENTWISE_OPERATORS.items()
        }

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        """Run a network on the arrays, and return its output."""
        self.model.clear()
        names = [self.model.add_input(array.dtype.name, array.shape) for array in arrays]
        self.ranks = {name: array.ndim for name, array in zip(names, arrays)}
        output_name = network(self, *names)
        content = self.model.serialise(output_name, arrays[0].dtype.name)

        options = self.runtime.SessionOptions()
        folder = tempfile.mkdtemp()
        options.enable_profiling = True
        options.profile_file_prefix = os.path.join(folder, "profile")
        providers = [_CUDA_PROVIDER if self.device == "gpu" else "CPUExecutionProvider"]
        try:
            session = self.runtime.InferenceSession(content, options, providers=providers)
            session.disable_fallback()
            output = session.run(None, dict(zip(names, arrays)))[0]
            with open(session.end_profiling()) as profile:
                self.record_devices_from_profile(json.load(profile))
        finally:
            shutil.rmtree(folder)
        return output

    def record_devices_from_profile(self, events):
        # type: (List[Dict[str, Any]]) -> None
        """Record the device that ran each node, from the events of ONNX Runtime's profile.

        Raise Skip if a float16 network was computed in float32 on the CPU.
        """
        nodes = [event["args"] for event in events if "provider" in (event.get("args") or ())]
        # The networks have no casts, so a Cast node means that ONNX Runtime changed the type.
        if self.device == "cpu" and any(node["op_name"] == "Cast" for node in nodes):
            raise Skip("on the CPU this release computes it in float32")
        for node in nodes:
            self.record_device(node["provider"] == _CUDA_PROVIDER)


QUICK = workloads(OnnxRuntimeAdapter, INFERENCE + ("elementwise",))
FULL = QUICK + workloads(OnnxRuntimeAdapter, ["batchnorm"])
