"""Probe CuPy and run the workloads on it. Without a GPU, CuPy can only compile kernels."""

import ctypes.util
import operator
import os

from .. import networks, tolerances
from ..adapter import Adapter
from ..isolation import Skip
from ..probes import distributions, elf
from ..workload_lists import INFERENCE, workloads
from ..workload_report import report_success
from . import nvrtc

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Sequence

    from ..adapter import NamedNetworks, Network

PRELOAD = ()

_CUDA_11_NVRTC = "libnvrtc.so.11.2"
_MAX_ERROR_LENGTH = 200

# This test kernel includes the same headers as CuPy's generated kernels. It uses float16, so that
# CUDA's own headers are needed too.
_KERNEL_SOURCE = """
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
    """Import CuPy, and return its version and the libraries that it fails to load."""
    import cupy

    # CuPy loads each library on first use. Only NVRTC is needed for every array.
    nvrtc_errors = _collect_errors(lambda: cupy.cuda.nvrtc.getVersion())
    facts = {"version": cupy.__version__, "lacking": _collect_errors(lambda: cupy.cuda.cublas)}
    # Loading NVRTC asks the runtime for its version, which fails on CUDA 11 without a driver.
    if any(message.startswith("cudaError") for message in nvrtc_errors):
        return dict(facts, sonames=[_CUDA_11_NVRTC])
    return dict(facts, unmet=nvrtc_errors)


def _collect_errors(function):
    # type: (Callable[[], Any]) -> List[str]
    """Call a function. Return ``[first line of the error]`` if it raises, and otherwise ``[]``."""
    try:
        function()
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        return [first_line[:_MAX_ERROR_LENGTH]]
    return []


class _CubinCaptured(Exception):
    """Raised with a compiled kernel, to stop CuPy before it loads the kernel into the driver."""

    def __init__(self, cubin):
        # type: (bytes) -> None
        Exception.__init__(self)
        self.cubin = cubin


class _CubinInterceptor(object):
    """A stand-in for the module ``cupy.cuda.function`` that captures a compiled kernel (cubin).

    CuPy calls ``Module().load(cubin)`` to pass the kernel to the driver, which may be absent.
    """

    Module = classmethod(lambda cls: cls())  # type: Any

    def _set_mapping(self, mapping):
        # type: (Any) -> None
        pass

    def load(self, cubin):
        # type: (bytes) -> None
        """Raise _CubinCaptured with the cubin, for ``compile_for`` to catch."""
        raise _CubinCaptured(cubin)


def compile_for(capability):
    # type: (str) -> Dict[str, Any]
    """Compile a test kernel for a compute capability, such as "7.5", without a GPU.

    This uses CuPy's own compiler code, headers and options, so it tests what CuPy would do on a
    GPU.
    """
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    import cupy
    from cupy.cuda import compiler

    # CuPy would ask the GPU which architecture to compile for.
    arch = capability.replace(".", "")
    compiler._get_arch = lambda: arch
    compiler._get_arch_for_options_for_nvrtc = lambda _=None: ("-arch=sm_" + arch, "cubin")
    compiler.function = _CubinInterceptor

    include_folder = os.path.join(os.path.dirname(cupy.__file__), "_core", "include")
    has_float16_header = os.path.exists(os.path.join(include_folder, "cupy", "float16.cuh"))
    source = _KERNEL_SOURCE % ("#include <cupy/float16.cuh>" if has_float16_header else "")
    cubin = b""
    try:
        cupy._core.core.compile_with_cache(source)
    except _CubinCaptured as captured:
        cubin = captured.cubin
    except cupy.cuda.runtime.CUDARuntimeError:
        # CuPy asks the runtime for its version, which fails on CUDA 11 without a driver. In that
        # case, give the same headers to NVRTC directly.
        if ctypes.util.find_library("nvrtc") != _CUDA_11_NVRTC:
            raise
        folders = [include_folder, os.path.join(include_folder, "cupy", "_cuda", "cuda-11")]
        cccl_pattern = os.path.join(include_folder, "cupy", "_cccl", "*")
        folders += distributions.find_on_import_path(cccl_pattern)
        options = ["-arch=sm_" + arch, "--std=c++17"] + ["-I" + folder for folder in folders]
        cubin = nvrtc.compile_kernel(_CUDA_11_NVRTC, source, options)
    if not cubin.startswith(elf.MAGIC):
        raise RuntimeError("NVRTC produced no cubin for sm_" + arch)
    return {"summary": "NVRTC compiled a float16 kernel for sm_" + arch, "compiler": "NVRTC"}


class CupyAdapter(Adapter):
    """Runs networks with CuPy, using array operations, since CuPy has no neural network layers."""

    has_gradients = False

    def __init__(self, device):
        # type: (str) -> None
        if device != "gpu":
            raise Skip("CuPy has no CPU mode")
        import cupy

        Adapter.__init__(self, device)
        self.cupy, self.matmul, self.tanh = cupy, cupy.matmul, cupy.tanh

    def conv(self, images, filters, padding):
        # type: (Any, Any, int) -> Any
        """Convolve the images with the filters, after adding ``padding`` zeros at each edge.

        CuPy has no convolution layer, so this adds up one tensor product for each position in a
        filter.
        """
        from ..real_world_problems import filter_windows

        filter_size = filters.shape[2:]
        pad_widths = [(0, 0), (0, 0)] + [(padding, padding)] * len(filter_size)
        images = self.cupy.pad(images, pad_widths, "constant")
        output = 0  # type: Any
        for position, window in filter_windows(images, filter_size):
            weights = filters[(Ellipsis,) + position]
            output = output + self.cupy.tensordot(weights, images[window], (1, 1))
        return output.swapaxes(0, 1)

    def elu(self, values):
        # type: (Any) -> Any
        """Apply the ELU activation."""
        return self.cupy.where(values > 0, values, self.cupy.expm1(values))

    def pool(self, images):
        # type: (Any) -> Any
        """Take the maximum of each 2x2 block."""
        count, channels, height, width = images.shape
        return images.reshape(count, channels, height // 2, 2, width // 2, 2).max((3, 5))

    def flatten(self, images, width):
        # type: (Any, int) -> Any
        """Reshape each image into a row of ``width`` values."""
        return images.reshape(-1, width)

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (Any, Any, Any, Any, Any, float) -> Any
        """Normalise each channel with the given statistics."""
        gain = scale / self.cupy.sqrt(variance + epsilon)
        return images * gain[:, None, None] + (shift - mean * gain)[:, None, None]

    def other_products(self):
        # type: () -> NamedNetworks
        """Return the matrix product functions besides ``matmul``, as (name, function) pairs."""
        return [
            ("cupy.dot", networks.from_operation(self.cupy.dot)),
            ("the @ operator", networks.at_operator),
        ]

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
        """Return the elementwise operations and reductions, by name."""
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
        """Run a network on the arrays, and return its output."""
        output = network(self, *map(self.cupy.asarray, arrays))
        self.record_device(isinstance(output, self.cupy.ndarray))
        return self.cupy.asnumpy(output)

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        """Sum the arrays with NCCL, and return the sum that each GPU receives."""
        cuda = self.cupy.cuda
        try:
            from cupy.cuda import nccl

            nccl.get_version()
        except (ImportError, AttributeError, RuntimeError):
            raise Skip("NCCL, which is optional for CuPy, does not load")
        tensors = []
        for rank, array in enumerate(arrays):
            with cuda.Device(rank):
                tensors.append(self.cupy.asarray(array))
        communicators = nccl.NcclCommunicator.initAll(len(arrays))
        nccl.groupStart()
        for communicator, tensor in zip(communicators, tensors):
            with tensor.device:
                address = tensor.data.ptr
                stream = cuda.Stream.null.ptr
                communicator.allReduce(
                    address, address, tensor.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream
                )
        nccl.groupEnd()
        sums = {}
        for tensor in tensors:
            with tensor.device:
                tensor.device.synchronize()
                self.record_device(isinstance(tensor, self.cupy.ndarray))
                sums["GPU %d" % tensor.device.id] = self.cupy.asnumpy(tensor)
        return sums

    def peak_gpu_memory(self):
        # type: () -> int
        """Return the most GPU memory that has been in use, in bytes.

        This is the current size of CuPy's memory pool, because the pool keeps every block that it
        allocates.
        """
        return int(self.cupy.get_default_memory_pool().total_bytes())


def conv(device):
    # type: (str) -> Dict[str, Any]
    """Check a convolution and its gradients.

    CuPy has no automatic differentiation, so each gradient is computed as another convolution.
    """
    from .. import reference

    adapter = CupyAdapter(device)
    images, filters, output_gradient = reference.conv_problem()
    # Both gradients are convolutions too.
    cases = (
        (images, filters),
        (output_gradient, filters[:, :, ::-1, ::-1].swapaxes(0, 1).copy()),
        (images.swapaxes(0, 1).copy(), output_gradient.swapaxes(0, 1).copy()),
    )
    results = [adapter.forward(networks.same_conv, arrays) for arrays in cases]
    # The filters' gradient comes out with its channels first.
    results[2] = results[2].swapaxes(0, 1)
    error = reference.check_conv(results, tolerances.float32_tolerance(device))
    return report_success(adapter, "forward and backward", error)


def train(device):
    # type: (str) -> Dict[str, Any]
    """Train a two-layer network, and check its loss at every step.

    CuPy has no automatic differentiation, so the formulas for the gradients are written out.
    """
    from .. import reference

    def gradient_descent(ops, inputs, targets, weights1, weights2):
        # type: (CupyAdapter, Any, Any, Any, Any) -> Any
        losses = ops.cupy.zeros(reference.STEPS)
        for step in range(reference.STEPS):
            hidden = ops.tanh(inputs.dot(weights1))
            residual = hidden.dot(weights2) - targets
            losses[step] = (residual * residual).mean()
            output_gradient = residual * (2.0 / residual.size)
            hidden_gradient = output_gradient.dot(weights2.T) * (1 - hidden * hidden)
            weights1 -= reference.LEARNING_RATE * inputs.T.dot(hidden_gradient)
            weights2 -= reference.LEARNING_RATE * hidden.T.dot(output_gradient)
        return losses

    adapter = CupyAdapter(device)
    losses = adapter.forward(gradient_descent, reference.training_problem())
    description, error = reference.check_training(losses, tolerances.float32_tolerance(device))
    return report_success(adapter, description, error)


# The shared conv workload would check no gradients, so CuPy's own replaces it.
QUICK = [conv if job.__name__ == "conv" else job for job in workloads(CupyAdapter, INFERENCE)]
QUICK += [train] + workloads(CupyAdapter, ["elementwise"])
FULL = QUICK + workloads(CupyAdapter, ["batchnorm", "allreduce"])
