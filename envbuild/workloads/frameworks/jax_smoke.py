"""JAX's adapter. Every network goes through jit, and so through XLA's compiler."""

import functools
import importlib
import operator
import os

from .. import networks
from ..adapter import TRAINING, Adapter, workloads
from ..isolation import Skip
from ..probes import distributions, loaded_libraries
from . import xla

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Optional, Sequence

    from ..adapter import Network, Spellings

PRELOAD = ("jax",)

_IN_JAXLIB = "jaxlib/cuda/*.so"
_XLA = "jax_plugins/xla_cuda*/*.so"

compile_for = xla.compile_for


def describe():
    # type: () -> Dict[str, Any]
    import jax

    # The CUDA half is a plug-in, or in older releases a part of jaxlib.
    plugin = distributions.locate("jax_cuda*_plugin")
    if not plugin:
        if not distributions.locate(_IN_JAXLIB):
            return {"version": jax.__version__, "cpu_only": True}
        return {"version": jax.__version__, "plugins": [_IN_JAXLIB]}
    name = os.path.basename(plugin[0])
    # What JAX does when it starts a GPU. Older releases leave it to their files' search paths.
    for folder in distributions.locate("jax_plugins/xla_cuda*"):
        starter = importlib.import_module("jax_plugins." + os.path.basename(folder))
        getattr(starter, "_load_nvidia_libraries", list)()
    built, plugins = importlib.import_module(name + "._versions"), [_XLA, name + "/*.so"]
    return {
        "version": jax.__version__,
        "plugins": plugins,
        "openers": plugins,
        "sonames": _sonames(built),
        "built_with_cudnn": loaded_libraries.cudnn_release(built.cudnn_build_version()),
        "faults": _refusal(name),
    }


def _refusal(plugin):
    # type: (str) -> List[str]
    """JAX only warns of a plug-in of another release, and goes on without its kernels."""
    import jaxlib

    try:
        check = importlib.import_module("jaxlib.plugin_support").check_plugin_version
        own = importlib.import_module(plugin + ".version").__version__
    except (ImportError, AttributeError):
        return []
    if check(plugin, jaxlib.__version__, own):
        return []
    return [
        "%s %s was built for another release than jaxlib %s" % (plugin, own, jaxlib.__version__)
    ]


def _sonames(built):
    # type: (Any) -> List[str]
    """The libraries that the plug-in opens, from the versions that it was built with."""
    cuda = built.cuda_runtime_build_version() // 1000
    majors = dict.fromkeys(("cudart", "cublas", "cupti"), cuda)
    for name in ("cufft", "cusolver", "cusparse"):
        majors[name] = getattr(built, name + "_build_version")() // 1000
    cudnn = str(loaded_libraries.cudnn_release(built.cudnn_build_version()))
    majors["cudnn"] = cudnn.partition(".")[0]
    return ["lib%s.so.%s" % pair for pair in sorted(majors.items())]


class Jax(Adapter):
    def __init__(self, device):
        # type: (str) -> None
        # It would otherwise ask for three quarters of a GPU that others may be using.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        Adapter.__init__(self, device)
        jax.config.update("jax_platforms", "cuda,cpu" if device == "gpu" else "cpu")
        self.jax = jax
        self.matmul, self.tanh, self.total = jax.numpy.matmul, jax.numpy.tanh, jax.numpy.sum
        self.elu, self.log_softmax = jax.nn.elu, jax.nn.log_softmax

    def conv(self, images, filters, padding):
        # type: (Any, Any, int) -> Any
        strides = (1,) * (filters.ndim - 2)
        return self.jax.lax.conv(images, filters, strides, "SAME" if padding else "VALID")

    def pool(self, images):
        # type: (Any) -> Any
        lax, size = self.jax.lax, (1, 1, 2, 2)
        return lax.reduce_window(images, -float("inf"), lax.max, size, size, "VALID")

    def flatten(self, images, width):
        # type: (Any, int) -> Any
        return images.reshape(-1, width)

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (Any, Any, Any, Any, Any, float) -> Any
        gain = scale * self.jax.lax.rsqrt(variance + epsilon)
        return (images - mean[:, None, None]) * gain[:, None, None] + shift[:, None, None]

    def other_products(self):
        # type: () -> Spellings
        return [
            ("jax.numpy.dot", networks.single(self.jax.numpy.dot)),
            ("jax.numpy.einsum", lambda _, *pair: self.jax.numpy.einsum("ij,jk->ik", *pair)),
            ("the @ operator", networks.at_operator),
        ]

    def other_convolutions(self):
        # type: () -> Spellings
        general = self.jax.lax.conv_general_dilated
        return [("lax.conv_general_dilated", lambda _, *pair: general(*(pair + ((1, 1), "SAME"))))]

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
        return {
            "relu": self.jax.nn.relu,
            "softmax": self.jax.nn.softmax,
            "exp": self.jax.numpy.exp,
            "sum": self.jax.numpy.sum,
            "mean": self.jax.numpy.mean,
            "add": operator.add,
            "multiply": operator.mul,
        }

    def _put(self, arrays):
        # type: (Sequence[Any]) -> Any
        return self.jax.device_put(list(arrays), self.jax.devices(self.device)[0])

    def _get(self, array):
        # type: (Any) -> Any
        for place in array.devices():
            self.saw(place.platform != "cpu")
        return self.jax.device_get(array)

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        return self._get(self.jax.jit(functools.partial(network, self))(*self._put(arrays)))

    def backward(self, network, arrays, upstream):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        def both_ways(back, *inputs):
            # type: (Any, Any) -> Any
            output, pull = self.jax.vjp(functools.partial(network, self), *inputs)
            return (output,) + pull(back)

        results = self.jax.jit(both_ways)(*self._put([upstream] + list(arrays)))
        return [self._get(array) for array in results]

    def descend(self, loss, batches, weights, rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        def step(batch, old):
            # type: (List[Any], List[Any]) -> Any
            value, slopes = self.jax.value_and_grad(lambda new: loss(self, *(batch + new)))(old)
            return value, [weight - rate * slope for weight, slope in zip(old, slopes)]

        compiled, current, losses = self.jax.jit(step), self._put(weights), []
        for batch in batches:
            value, current = compiled(self._put(batch), current)
            losses.append(float(self._get(value)))
        return losses

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        """XLA makes an all-reduce of a sum along the sharded axis that every device is to have."""
        import numpy
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        found = self.jax.devices(self.device)[: len(arrays)]
        if len(found) < len(arrays):
            raise Skip("JAX uses only %d of the %d GPUs" % (len(found), len(arrays)))
        mesh = Mesh(numpy.array(found), ("gpus",))
        apart, whole = (
            NamedSharding(mesh, PartitionSpec("gpus")),
            NamedSharding(mesh, PartitionSpec()),
        )
        add = self.jax.jit(lambda rows: rows.sum(0), out_shardings=whole)
        total = add(self.jax.device_put(numpy.stack(arrays), apart))
        return {str(copy.device): self._get(copy.data) for copy in total.addressable_shards}

    def uses_cudnn(self):
        # type: () -> Optional[bool]
        """In the compiled program, a convolution is either a call of cuDNN or still XLA's own."""
        from .. import reference

        arrays = self._put(reference.conv_problem()[:2])
        program = self.jax.jit(functools.partial(networks.same_conv, self)).lower(*arrays).compile()
        self._get(program(*arrays))
        text = program.as_text() or ""
        if "__cudnn$" in text:
            return True
        return False if " convolution(" in text else None

    def peak_gpu_memory(self):
        # type: () -> int
        return int(self.jax.devices("gpu")[0].memory_stats()["peak_bytes_in_use"])


QUICK = workloads(Jax, TRAINING + ("elementwise",))
FULL = QUICK + workloads(Jax, ["batchnorm", "allreduce"])
