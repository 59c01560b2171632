"""ONNX Runtime's adapter. It runs networks forward only."""

import functools
import json
import os
import shutil
import tempfile

from ..adapter import INFERENCE, Adapter, workloads
from ..isolation import Skip
from ..probes import distributions, elf, loader
from .onnx_model import Model

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Sequence

    from ..adapter import Network, Spellings

PRELOAD = ("onnxruntime",)

_CUDA = "CUDAExecutionProvider"
_PROVIDER = "onnxruntime/capi/libonnxruntime_providers_cuda.so"
_ELEMENTWISE = {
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
    import onnxruntime

    if _CUDA not in onnxruntime.get_available_providers():
        return {"version": onnxruntime.__version__, "cpu_only": True}
    advice = "onnxruntime finds CUDA only after a program calls onnxruntime.preload_dlls()"
    return {
        "version": onnxruntime.__version__,
        "plugins": [_PROVIDER],
        "openers": [_PROVIDER],
        "sonames": _opened(),
        "advice": advice if _preload(onnxruntime) else None,
    }


def _opened():
    # type: () -> List[str]
    """Newer releases do not link against cuDNN, and open it at the first convolution."""
    needed = [
        name for path in distributions.locate(_PROVIDER) for name in elf.dynamic(path)["needed"]
    ]
    shared = any(name.startswith("libcublas.") for name in needed)
    return ["libcudnn.so.9"] if shared and not any("cudnn" in name for name in needed) else []


def _preload(onnxruntime):
    # type: (Any) -> bool
    """Have it load NVIDIA's wheels, if the loader alone would not find its libraries."""
    provider = distributions.locate(_PROVIDER)
    lost = any(map(loader.complaints, provider))
    lost = lost or not all(loader.find(soname, provider) for soname in _opened())
    if lost and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()
    return lost


class OnnxRuntime(Adapter):
    """It gives the CPU whatever the GPU cannot take, so its profile is read for every node."""

    differentiates = False
    no_float16 = r"NOT_IMPLEMENTED"

    def __init__(self, device):
        # type: (str) -> None
        import onnxruntime

        Adapter.__init__(self, device)
        if device == "gpu":
            _preload(onnxruntime)
        self.runtime, self.model = onnxruntime, Model()
        self.ranks = {}  # type: Dict[str, int]
        self.matmul, self.tanh, self.elu = (
            functools.partial(self.model.node, operator) for operator in ("MatMul", "Tanh", "Elu")
        )

    def conv(self, images, filters, padding):
        # type: (str, str, int) -> str
        pads = [padding] * 2 * (self.ranks[filters] - 2)
        return self.model.node("Conv", images, filters, pads=pads)

    def pool(self, images):
        # type: (str) -> str
        return self.model.node("MaxPool", images, kernel_shape=[2, 2], strides=[2, 2])

    def flatten(self, images, width):
        # type: (str, int) -> str
        return self.model.node("Flatten", images)

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (str, str, str, str, str, float) -> str
        inputs = (images, scale, shift, mean, variance)
        return self.model.node("BatchNormalization", *inputs, epsilon=epsilon)

    def other_products(self):
        # type: () -> Spellings
        return [("Gemm", lambda _, left, right: self.model.node("Gemm", left, right))]

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
        return {name: functools.partial(self.model.node, op) for name, op in _ELEMENTWISE.items()}

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        self.model.clear()
        names = [self.model.input(array.dtype.name, array.shape) for array in arrays]
        self.ranks = {name: array.ndim for name, array in zip(names, arrays)}
        content = self.model.serialised(network(self, *names), arrays[0].dtype.name)
        options, folder = self.runtime.SessionOptions(), tempfile.mkdtemp()
        options.enable_profiling = True
        options.profile_file_prefix = os.path.join(folder, "profile")
        providers = [_CUDA if self.device == "gpu" else "CPUExecutionProvider"]
        try:
            session = self.runtime.InferenceSession(content, options, providers=providers)
            session.disable_fallback()
            output = session.run(None, dict(zip(names, arrays)))[0]
            with open(session.end_profiling()) as profile:
                self.read_profile(json.load(profile))
        finally:
            shutil.rmtree(folder)
        return output

    def read_profile(self, events):
        # type: (List[Dict[str, Any]]) -> None
        nodes = [event["args"] for event in events if "provider" in (event.get("args") or ())]
        # No network has a cast of its own.
        if self.device == "cpu" and any(node["op_name"] == "Cast" for node in nodes):
            raise Skip("on the CPU this release computes it in float32")
        for node in nodes:
            self.saw(node["provider"] == _CUDA)


QUICK = workloads(OnnxRuntime, INFERENCE + ("elementwise",))
FULL = QUICK + workloads(OnnxRuntime, ["batchnorm"])
