"""PyTorch's adapter, for 1.0 and later."""

import copy
import functools
import operator
import re

from .. import networks, plain, plain_jobs, tolerances
from ..adapter import TRAINING, Adapter, ask_about_cudnn, workloads
from ..isolation import Skip
from ..probes import distributions, loaded_libraries
from ..workload_report import report

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Optional, Sequence

    from ..adapter import Network, Spellings, Workload

# An optimizer imports Dynamo, which takes as long as torch itself.
PRELOAD = ("torch", "torch._dynamo") if distributions.locate("torch/_dynamo") else ("torch",)
EXTENSIONS_LINK = r"lib(c10|torch)(_cpu|_cuda|_python)?\.so$"
EXTENSIONS_CALL = r"_Z[A-Z]*NK?(3c10|2at|5torch|6caffe2)|(aoti_)?torch_"

# For torch.linalg, and for the operations that it compiles at run time.
_ON_FIRST_USE = ("torch/lib/libtorch_cuda_linalg.so", "torch/lib/libcaffe2_nvrtc.so")
_OWN_CONVOLUTION = re.compile(r"thnn_conv|slow_conv")


def describe():
    # type: () -> Dict[str, Any]
    import torch

    built_for = torch.version.cuda
    return {
        "version": str(torch.__version__),
        "cpu_only": built_for is None,
        "cuda": built_for,
        "cudnn": loaded_libraries.cudnn_release(built_for and torch.backends.cudnn.version()),
        "compiled_for": (getattr(torch._C, "_cuda_getArchFlags", str)() or "").split(),
        "numpy_error": _numpy_error(torch),
        "lacking": loaded_libraries.unmet(
            [path for path in _ON_FIRST_USE if distributions.locate(path)], ()
        ),
    }


def _numpy_error(torch):
    # type: (Any) -> Optional[str]
    """torch only warns of a NumPy that it cannot use, and fails when it is first given an array."""
    if not distributions.locate("numpy/__init__.py"):
        return None
    import numpy

    try:
        torch.from_numpy(numpy.zeros(1))
    except (RuntimeError, TypeError) as error:
        return str(error)
    return None


class Torch(Adapter):
    no_float16 = r"not (implemented|supported).*Half"

    def __init__(self, device):
        # type: (str) -> None
        import torch

        Adapter.__init__(self, device)
        self.torch, self.nn = torch, torch.nn.functional
        self.matmul, self.tanh, self.total, self.elu = torch.mm, torch.tanh, torch.sum, self.nn.elu

    def conv(self, images, filters, padding):
        # type: (Any, Any, int) -> Any
        convolve = self.nn.conv3d if filters.dim() == 5 else self.nn.conv2d
        return convolve(images, filters, padding=padding)

    def pool(self, images):
        # type: (Any) -> Any
        return self.nn.max_pool2d(images, 2)

    def flatten(self, images, width):
        # type: (Any, int) -> Any
        return images.reshape(-1, width)

    def log_softmax(self, scores):
        # type: (Any) -> Any
        return self.nn.log_softmax(scores, 1)

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (Any, Any, Any, Any, Any, float) -> Any
        return self.nn.batch_norm(images, mean, variance, scale, shift, eps=epsilon)

    def other_products(self):
        # type: () -> Spellings
        torch = self.torch
        return [
            ("torch.matmul", networks.single(torch.matmul)),
            ("Tensor.mm", lambda _, left, right: left.mm(right)),
            ("Tensor.matmul", lambda _, left, right: left.matmul(right)),
            ("the @ operator", networks.at_operator),
            ("torch.bmm", lambda _, left, right: torch.bmm(left[None], right[None])[0]),
            ("nn.functional.linear", lambda _, left, right: self.nn.linear(left, right.t())),
        ]

    def other_convolutions(self):
        # type: () -> Spellings
        def layer(_, images, filters):
            # type: (Any, Any, Any) -> Any
            module = self.torch.nn.Conv2d(filters.size(1), filters.size(0), 3, 1, 1, bias=False)
            module.weight = self.torch.nn.Parameter(filters)
            return module(images)

        return [
            ("torch.conv2d", lambda _, x, filters: self.torch.conv2d(x, filters, padding=1)),
            ("nn.Conv2d", layer),
        ]

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
        return {
            "relu": self.nn.relu,
            "softmax": lambda scores: self.nn.softmax(scores, 1),
            "exp": self.torch.exp,
            "sum": self.torch.sum,
            "mean": self.torch.mean,
            "add": operator.add,
            "multiply": operator.mul,
        }

    def _tensor(self, array):
        # type: (Any) -> Any
        return self.torch.from_numpy(array)

    def _array(self, tensor):
        # type: (Any) -> Any
        return tensor.numpy()

    def _put(self, arrays, gradient=False):
        # type: (Sequence[Any], bool) -> List[Any]
        place = "cuda:0" if self.device == "gpu" else "cpu"
        return [self._tensor(array).to(place).requires_grad_(gradient) for array in arrays]

    def _get(self, tensor):
        # type: (Any) -> Any
        self.saw(tensor.is_cuda)
        return self._array(tensor.detach().cpu())

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        return self._get(network(self, *self._put(arrays)))

    def backward(self, network, arrays, upstream):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        tensors = self._put(arrays, True)
        output = network(self, *tensors)
        output.backward(*self._put([upstream]))
        return [self._get(output)] + [self._get(tensor.grad) for tensor in tensors]

    def descend(self, loss, batches, weights, rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        tensors = self._put([copy.copy(array) for array in weights], True)
        optimizer, losses = self.torch.optim.SGD(tensors, lr=rate), []
        for batch in batches:
            optimizer.zero_grad()
            value = loss(self, *(self._put(batch) + tensors))
            value.backward()
            optimizer.step()
            losses.append(float(self._get(value)))
        return losses

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        from torch.cuda import nccl

        tensors = [self._tensor(array).to("cuda:%d" % rank) for rank, array in enumerate(arrays)]
        if not nccl.is_available(tensors):
            raise Skip("this build has no NCCL")
        nccl.all_reduce(tensors)
        return {str(tensor.device): self._get(tensor) for tensor in tensors}

    def _conv_problem(self):
        # type: () -> Sequence[Any]
        from .. import reference

        return reference.conv_problem()

    def uses_cudnn(self):
        # type: () -> Optional[bool]
        """The profiler names the operator to which the convolution was handed."""
        tensors = self._put(self._conv_problem()[:2])
        with self.torch.autograd.profiler.profile() as profile:
            self._get(networks.same_conv(self, *tensors))
        names = " ".join(event.name for event in profile.function_events)
        if "cudnn_convolution" in names:
            return True
        return False if _OWN_CONVOLUTION.search(names) else None

    def peak_gpu_memory(self):
        # type: () -> int
        return int(self.torch.cuda.max_memory_allocated(0))


class TorchOnLists(Torch):
    """For an image with no NumPy, which torch does not depend on."""

    def __init__(self, device, dtype="float32"):
        # type: (str, str) -> None
        Torch.__init__(self, device)
        self.dtype = getattr(self.torch, dtype)

    def _tensor(self, array):
        # type: (Any) -> Any
        return self.torch.tensor(array, dtype=self.torch.float32).to(self.dtype)

    def _array(self, tensor):
        # type: (Any) -> Any
        if tensor.dtype != self.dtype:
            raise tolerances.WrongResult("the output is %s, not %s" % (tensor.dtype, self.dtype))
        return tensor.float().tolist()

    def _conv_problem(self):
        # type: () -> Sequence[Any]
        return plain.conv_problem()


def compile(device):
    # type: (str) -> Dict[str, Any]
    import numpy
    import torch

    from .. import reference

    if not hasattr(torch, "compile"):
        raise Skip("this release has no torch.compile")
    if device == "gpu" and torch.cuda.get_device_capability() < (7, 0):
        raise Skip("Triton needs a GPU of capability 7.0 or newer")
    import torch._dynamo

    # Some releases fall back to plain PyTorch by default, which would prove nothing.
    torch._dynamo.config.suppress_errors = False
    adapter, values = Torch(device), reference.random(10, 64, 64)
    compiled = torch.compile(lambda x: (x.sin() * x).sum(1), fullgraph=True)
    ones = numpy.ones(64, "float32")
    output, gradient = adapter.backward(lambda _, x: compiled(x), [values], ones)
    exact = values.astype("float64")
    slope = numpy.cos(exact) * exact + numpy.sin(exact)
    error = max(
        reference.compare("the output", output, (numpy.sin(exact) * exact).sum(1), 1e-4),
        reference.compare("the gradient", gradient, slope, 1e-4),
    )
    return report(adapter, "torch.compile, forward and backward", error)


def _lacks_numpy():
    # type: () -> bool
    """Whether NumPy is not installed at all. One that is broken must fail the workloads."""
    try:
        import numpy
    except ImportError as error:
        return bool(re.match(r"No module named '?numpy'?$", str(error)))
    return False


def _with_or_without_numpy(usual):
    # type: (Workload) -> Workload
    name = usual.__name__

    def workload(device):
        # type: (str) -> Dict[str, Any]
        if not _lacks_numpy():
            return usual(device)
        if name not in plain_jobs.NAMES:
            raise Skip("its answer comes from NumPy, which is not installed")
        return dict(getattr(plain_jobs, name)(functools.partial(TorchOnLists, device), device))

    workload.__name__ = name
    if name == "conv":
        ask_about_cudnn(workload, lambda on: TorchOnLists(on) if _lacks_numpy() else Torch(on))
    return workload


QUICK = [_with_or_without_numpy(job) for job in workloads(Torch, TRAINING + ("elementwise",))]
_SLOW = workloads(Torch, ["batchnorm", "allreduce"]) + [compile]
FULL = QUICK + [_with_or_without_numpy(job) for job in _SLOW]
