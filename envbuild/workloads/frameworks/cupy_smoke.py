"""CuPy's adapter. It has no CPU mode: without a GPU it can only compile."""

import ctypes.util
import itertools
import operator

from .. import networks, tolerances
from ..adapter import INFERENCE, Adapter, workloads
from ..isolation import Skip
from ..probes import distributions
from ..workload_report import report
from . import nvrtc

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Sequence

    from ..adapter import Network, Spellings

PRELOAD = ()

_NVRTC_11 = "libnvrtc.so.11.2"

# The headers that CuPy's generated kernels include. float16 brings in CUDA's own.
_SOURCE = """
#include <cupy/carray.cuh>
#include <cupy/complex.cuh>
%s
extern "C" __global__ void scale(const float16* in, complex<float>* out, int count) {
    int i = blockDim.x * blockIdx.x + threadIdx.x;
    if (i < count) out[i] = complex<float>(float(in[i]), 1.0f) * 2.0f;
}
"""


def describe():
    # type: () -> Dict[str, Any]
    import cupy

    # It loads each library when that is first used. Only NVRTC is needed for every array.
    unmet = _complaints(lambda: cupy.cuda.nvrtc.getVersion())
    facts = {"version": cupy.__version__, "lacking": _complaints(lambda: cupy.cuda.cublas)}
    # On the way it asks the runtime for its version, and CUDA 11's answers only with a driver.
    if any(text.startswith("cudaError") for text in unmet):
        return dict(facts, sonames=[_NVRTC_11])
    return dict(facts, unmet=unmet)


def _complaints(use):
    # type: (Callable[[], Any]) -> List[str]
    try:
        use()
    except Exception as error:
        return [str(error).partition("\n")[0][:200]]
    return []


def compile_for(capability):
    # type: (str) -> Dict[str, Any]
    """Take a kernel down CuPy's own path, with its headers and options, as far as the cubin."""
    import os

    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    import cupy
    from cupy.cuda import compiler

    arch = capability.replace(".", "")
    cubins = []  # type: List[bytes]

    class Compiled(Exception):
        pass

    class Loader(object):
        """Takes the place of the step that hands the cubin to the driver."""

        Module = classmethod(lambda cls: cls())  # type: Any

        def _set_mapping(self, mapping):
            # type: (Any) -> None
            pass

        def load(self, cubin):
            # type: (bytes) -> None
            cubins.append(cubin)
            raise Compiled

    # CuPy would ask the GPU at hand which architecture to compile for.
    compiler._get_arch = lambda: arch
    compiler._get_arch_for_options_for_nvrtc = lambda _=None: ("-arch=sm_" + arch, "cubin")
    compiler.function = Loader
    include = os.path.join(os.path.dirname(cupy.__file__), "_core", "include")
    apart = os.path.exists(os.path.join(include, "cupy", "float16.cuh"))
    source = _SOURCE % ("#include <cupy/float16.cuh>" if apart else "")
    try:
        cupy._core.core.compile_with_cache(source)
    except Compiled:
        pass
    except cupy.cuda.runtime.CUDARuntimeError:
        # CuPy asks the runtime for its version on the way, and CUDA 11's answers only where there
        # is a driver. So give NVRTC the same headers directly.
        if ctypes.util.find_library("nvrtc") != _NVRTC_11:
            raise
        folders = [include, os.path.join(include, "cupy", "_cuda", "cuda-11")]
        folders += distributions.locate(os.path.join(include, "cupy", "_cccl", "*"))
        options = ["-arch=sm_" + arch, "--std=c++17"] + ["-I" + folder for folder in folders]
        cubins.append(nvrtc.compile_kernel(_NVRTC_11, source, options))
    if not cubins or not cubins[0].startswith(b"\x7fELF"):
        raise RuntimeError("NVRTC produced no cubin for sm_" + arch)
    return {"summary": "NVRTC compiled a float16 kernel for sm_" + arch, "compiler": "NVRTC"}


class Cupy(Adapter):
    """CuPy has arrays and no layers, so these are built from its products and reductions."""

    differentiates = False

    def __init__(self, device):
        # type: (str) -> None
        if device != "gpu":
            raise Skip("CuPy has no CPU mode")
        import cupy

        Adapter.__init__(self, device)
        self.cupy, self.matmul, self.tanh = cupy, cupy.matmul, cupy.tanh

    def conv(self, images, filters, padding):
        # type: (Any, Any, int) -> Any
        size = filters.shape[2:]
        images = self.cupy.pad(images, [(0, 0)] * 2 + [(padding, padding)] * len(size), "constant")
        output = 0  # type: Any
        for tap in itertools.product(*map(range, size)):
            spans = zip(tap, images.shape[2:], size)
            window = tuple(slice(at, at + length - n + 1) for at, length, n in spans)
            output = output + self.cupy.tensordot(
                filters[(Ellipsis,) + tap], images[(Ellipsis,) + window], (1, 1)
            )
        return output.swapaxes(0, 1)

    def elu(self, values):
        # type: (Any) -> Any
        return self.cupy.where(values > 0, values, self.cupy.expm1(values))

    def pool(self, images):
        # type: (Any) -> Any
        count, channels, height, width = images.shape
        return images.reshape(count, channels, height // 2, 2, width // 2, 2).max((3, 5))

    def flatten(self, images, width):
        # type: (Any, int) -> Any
        return images.reshape(-1, width)

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (Any, Any, Any, Any, Any, float) -> Any
        gain = scale / self.cupy.sqrt(variance + epsilon)
        return images * gain[:, None, None] + (shift - mean * gain)[:, None, None]

    def other_products(self):
        # type: () -> Spellings
        return [
            ("cupy.dot", networks.single(self.cupy.dot)),
            ("the @ operator", networks.at_operator),
        ]

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
        return {
            "relu": lambda values: self.cupy.maximum(values, 0),
            "exp": self.cupy.exp,
            "sum": self.cupy.sum,
            "mean": self.cupy.mean,
            "add": operator.add,
            "multiply": operator.mul,
        }

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        output = network(self, *map(self.cupy.asarray, arrays))
        self.saw(isinstance(output, self.cupy.ndarray))
        return self.cupy.asnumpy(output)

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        cuda, tensors = self.cupy.cuda, []
        try:
            from cupy.cuda import nccl

            nccl.get_version()
        except (ImportError, AttributeError, RuntimeError):
            raise Skip("NCCL, which is optional for CuPy, does not load")
        for rank, array in enumerate(arrays):
            with cuda.Device(rank):
                tensors.append(self.cupy.asarray(array))
        members = nccl.NcclCommunicator.initAll(len(arrays))
        nccl.groupStart()
        for member, tensor in zip(members, tensors):
            with tensor.device:
                at, stream = tensor.data.ptr, cuda.Stream.null.ptr
                member.allReduce(at, at, tensor.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream)
        nccl.groupEnd()
        sums = {}
        for tensor in tensors:
            with tensor.device:
                tensor.device.synchronize()
                self.saw(isinstance(tensor, self.cupy.ndarray))
                sums["GPU %d" % tensor.device.id] = self.cupy.asnumpy(tensor)
        return sums

    def peak_gpu_memory(self):
        # type: () -> int
        """The pool keeps every block that it has taken."""
        return int(self.cupy.get_default_memory_pool().total_bytes())


def conv(device):
    # type: (str) -> Dict[str, Any]
    from .. import reference

    adapter = Cupy(device)
    images, filters, upstream = reference.conv_problem()
    # Both gradients are convolutions too.
    cases = (
        (images, filters),
        (upstream, filters[:, :, ::-1, ::-1].swapaxes(0, 1).copy()),
        (images.swapaxes(0, 1).copy(), upstream.swapaxes(0, 1).copy()),
    )
    results = [adapter.forward(networks.same_conv, arrays) for arrays in cases]
    results[2] = results[2].swapaxes(0, 1)
    error = reference.check_conv(results, tolerances.float32(device))
    return report(adapter, "forward and backward", error)


def train(device):
    # type: (str) -> Dict[str, Any]
    from .. import reference

    def descend(ops, inputs, targets, first, second):
        # type: (Cupy, Any, Any, Any, Any) -> Any
        losses = ops.cupy.zeros(reference.STEPS)
        for step in range(reference.STEPS):
            hidden = ops.tanh(inputs.dot(first))
            miss = hidden.dot(second) - targets
            losses[step] = (miss * miss).mean()
            to_output = miss * (2.0 / miss.size)
            to_hidden = to_output.dot(second.T) * (1 - hidden * hidden)
            first -= reference.LEARNING_RATE * inputs.T.dot(to_hidden)
            second -= reference.LEARNING_RATE * hidden.T.dot(to_output)
        return losses

    adapter = Cupy(device)
    losses = adapter.forward(descend, reference.training_problem())
    return report(adapter, *reference.check_training(losses, tolerances.float32(device)))


QUICK = [conv if job.__name__ == "conv" else job for job in workloads(Cupy, INFERENCE)] + [train]
QUICK += workloads(Cupy, ["elementwise"])
FULL = QUICK + workloads(Cupy, ["batchnorm", "allreduce"])
