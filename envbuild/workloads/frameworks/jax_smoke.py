"""Probe JAX and run the workloads on it. Every network is compiled by XLA, through ``jax.jit``."""

import functools
import importlib
import operator
import os

from .. import networks
from ..adapter import Adapter
from ..isolation import Skip
from ..probes import distributions, library_versions
from ..workload_lists import TRAINING, workloads
from . import xla

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Optional, Sequence

    from ..adapter import NamedNetworks, Network

PRELOAD = ("jax",)

_JAXLIB_CUDA_LIBRARIES = "jaxlib/cuda/*.so"
_XLA_PLUGIN_LIBRARIES = "jax_plugins/xla_cuda*/*.so"

compile_for = xla.compile_for


def describe():
    # type: () -> Dict[str, Any]
    """Import JAX, and return its version and the libraries that it loads on a GPU."""
    import jax

    # The CUDA support is a plugin, or in older releases a part of jaxlib.
    plugin_folders = distributions.find_on_import_path("jax_cuda*_plugin")
    if not plugin_folders:
        if not distributions.find_on_import_path(_JAXLIB_CUDA_LIBRARIES):
            return {"version": jax.__version__, "cpu_only": True}
        return {"version": jax.__version__, "plugins": [_JAXLIB_CUDA_LIBRARIES]}

    # Load NVIDIA's libraries, as JAX does when it starts a GPU. Older releases have no such step,
    # and rely on their libraries' search paths.
    for folder in distributions.find_on_import_path("jax_plugins/xla_cuda*"):
        xla_plugin = importlib.import_module("jax_plugins." + os.path.basename(folder))
        if hasattr(xla_plugin, "_load_nvidia_libraries"):
            xla_plugin._load_nvidia_libraries()

    plugin = os.path.basename(plugin_folders[0])
    versions = importlib.import_module(plugin + "._versions")
    libraries = [_XLA_PLUGIN_LIBRARIES, plugin + "/*.so"]
    return {
        "version": jax.__version__,
        "plugins": libraries,
        "openers": libraries,
        "sonames": _list_opened_sonames(versions),
        "built_with_cudnn": library_versions.format_cudnn_version(versions.cudnn_build_version()),
        "faults": _check_plugin_version(plugin),
    }


def _check_plugin_version(plugin):
    # type: (str) -> List[str]
    """Return ``[error message]`` if JAX's CUDA plugin is not for this jaxlib, and otherwise ``[]``.

    ``plugin`` is the plugin's module name, such as "jax_cuda12_plugin". On a mismatch, JAX itself
    only prints a warning, and then runs without the plugin.
    """
    import jaxlib

    try:
        is_compatible = importlib.import_module("jaxlib.plugin_support").check_plugin_version
        plugin_version = importlib.import_module(plugin + ".version").__version__
    except (ImportError, AttributeError):
        return []
    if is_compatible(plugin, jaxlib.__version__, plugin_version):
        return []
    message = "%s %s was built for another release than jaxlib %s"
    return [message % (plugin, plugin_version, jaxlib.__version__)]


def _list_opened_sonames(versions):
    # type: (Any) -> List[str]
    """Return the sonames of the CUDA libraries that JAX's CUDA plugin opens.

    ``versions`` is the plugin's ``_versions`` module, which says what the plugin was built with.
    """
    # The major version is the number divided by 1000: 12060 means 12.
    cuda_major = versions.cuda_runtime_build_version() // 1000
    majors = dict.fromkeys(("cudart", "cublas", "cupti"), cuda_major)
    for name in ("cufft", "cusolver", "cusparse"):
        majors[name] = getattr(versions, name + "_build_version")() // 1000
    cudnn_version = str(library_versions.format_cudnn_version(versions.cudnn_build_version()))
    majors["cudnn"] = cudnn_version.partition(".")[0]
    return ["lib%s.so.%s" % (name, major) for name, major in sorted(majors.items())]


class JaxAdapter(Adapter):
    """Runs networks with JAX."""

    def __init__(self, device):
        # type: (str) -> None
        # JAX would otherwise allocate three quarters of a GPU that others may be using.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        Adapter.__init__(self, device)
        jax.config.update("jax_platforms", "cuda,cpu" if device == "gpu" else "cpu")
        self.jax = jax
        self.matmul, self.tanh, self.total = jax.numpy.matmul, jax.numpy.tanh, jax.numpy.sum
        self.elu, self.log_softmax = jax.nn.elu, jax.nn.log_softmax

    def conv(self, images, filters, padding):
        # type: (Any, Any, int) -> Any
        """Convolve the images with the filters. ``padding`` is 0 or 1."""
        strides = (1,) * (filters.ndim - 2)
        return self.jax.lax.conv(images, filters, strides, "SAME" if padding else "VALID")

    def pool(self, images):
        # type: (Any) -> Any
        """Take the maximum of each 2x2 block."""
        lax = self.jax.lax
        window = (1, 1, 2, 2)
        return lax.reduce_window(images, -float("inf"), lax.max, window, window, "VALID")

    def flatten(self, images, width):
        # type: (Any, int) -> Any
        """Reshape each image into a row of ``width`` values."""
        return images.reshape(-1, width)

    def batch_norm(self, images, scale, shift, mean, variance, epsilon):
        # type: (Any, Any, Any, Any, Any, float) -> Any
        """Normalise each channel with the given statistics."""
        gain = scale * self.jax.lax.rsqrt(variance + epsilon)
        return (images - mean[:, None, None]) * gain[:, None, None] + shift[:, None, None]

    def other_products(self):
        # type: () -> NamedNetworks
        """Return the matrix product functions besides ``matmul``, as (name, function) pairs."""
        return [
            ("jax.numpy.dot", networks.from_operation(self.jax.numpy.dot)),
            ("jax.numpy.einsum", lambda _, *pair: self.jax.numpy.einsum("ij,jk->ik", *pair)),
            ("the @ operator", networks.at_operator),
        ]

    def other_convolutions(self):
        # type: () -> NamedNetworks
        """Return the convolution functions besides ``conv``, as (name, function) pairs."""

        def general_convolution(_, images, filters):
            # type: (Any, Any, Any) -> Any
            return self.jax.lax.conv_general_dilated(images, filters, (1, 1), "SAME")

        return [("lax.conv_general_dilated", general_convolution)]

    def elementwise(self):
        # type: () -> Dict[str, Callable[..., Any]]
        """Return the elementwise operations and reductions, by name."""
        return {
            "relu": self.jax.nn.relu,
            "softmax": self.jax.nn.softmax,
            "exp": self.jax.numpy.exp,
            "sum": self.jax.numpy.sum,
            "mean": self.jax.numpy.mean,
            "add": operator.add,
            "multiply": operator.mul,
        }

    def _to_device(self, arrays):
        # type: (Sequence[Any]) -> Any
        return self.jax.device_put(list(arrays), self.jax.devices(self.device)[0])

    def _to_host(self, array):
        # type: (Any) -> Any
        for array_device in array.devices():
            self.record_device(array_device.platform != "cpu")
        return self.jax.device_get(array)

    def forward(self, network, arrays):
        # type: (Network, Sequence[Any]) -> Any
        """Run a network on the arrays, and return its output."""
        compiled = self.jax.jit(functools.partial(network, self))
        return self._to_host(compiled(*self._to_device(arrays)))

    def backward(self, network, arrays, output_gradient):
        # type: (Network, Sequence[Any], Any) -> List[Any]
        """Backpropagate ``output_gradient``. Return the output, then each input's gradient."""

        def forward_and_backward(gradient, *inputs):
            # type: (Any, Any) -> Any
            output, pullback = self.jax.vjp(functools.partial(network, self), *inputs)
            return (output,) + pullback(gradient)

        compiled = self.jax.jit(forward_and_backward)
        results = compiled(*self._to_device([output_gradient] + list(arrays)))
        return [self._to_host(array) for array in results]

    def train(self, loss, batches, weights, learning_rate):
        # type: (Network, Sequence[Sequence[Any]], Sequence[Any], float) -> List[float]
        """Take one step of gradient descent on each batch, and return the losses."""

        def train_step(batch, old_weights):
            # type: (List[Any], List[Any]) -> Any
            loss_and_gradients = self.jax.value_and_grad(
                lambda params: loss(self, *(batch + params))
            )
            value, gradients = loss_and_gradients(old_weights)
            pairs = zip(old_weights, gradients)
            return value, [weight - learning_rate * gradient for weight, gradient in pairs]

        compiled = self.jax.jit(train_step)
        current_weights = self._to_device(weights)
        losses = []
        for batch in batches:
            value, current_weights = compiled(self._to_device(batch), current_weights)
            losses.append(float(self._to_host(value)))
        return losses

    def allreduce(self, arrays):
        # type: (Sequence[Any]) -> Dict[str, Any]
        """Put each array on its own GPU, add them, and return the sum that each GPU receives.

        The input is sharded across the GPUs and the output is replicated on all of them, which
        makes XLA use an all-reduce.
        """
        import numpy
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        devices = self.jax.devices(self.device)[: len(arrays)]
        if len(devices) < len(arrays):
            raise Skip("JAX uses only %d of the %d GPUs" % (len(devices), len(arrays)))
        mesh = Mesh(numpy.array(devices), ("gpus",))
        sharded = NamedSharding(mesh, PartitionSpec("gpus"))
        replicated = NamedSharding(mesh, PartitionSpec())
        add = self.jax.jit(lambda rows: rows.sum(0), out_shardings=replicated)
        total = add(self.jax.device_put(numpy.stack(arrays), sharded))
        return {str(shard.device): self._to_host(shard.data) for shard in total.addressable_shards}

    def uses_cudnn(self):
        # type: () -> Optional[bool]
        """Compile and run a convolution, and return whether the compiled program calls cuDNN.

        Return False if the program uses XLA's own convolution instead, and None if neither kind of
        convolution is found in it.
        """
        from .. import reference

        arrays = self._to_device(reference.conv_problem()[:2])
        convolve = self.jax.jit(functools.partial(networks.same_conv, self))
        program = convolve.lower(*arrays).compile()
        self._to_host(program(*arrays))
        text = program.as_text() or ""
        if "__cudnn$" in text:
            return True
        return False if " convolution(" in text else None

    def peak_gpu_memory(self):
        # type: () -> int
        """Return the most GPU memory that has been in use, in bytes."""
        return int(self.jax.devices("gpu")[0].memory_stats()["peak_bytes_in_use"])


QUICK = workloads(JaxAdapter, TRAINING + ("elementwise",))
FULL = QUICK + workloads(JaxAdapter, ["batchnorm", "allreduce"])
