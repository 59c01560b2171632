"""Compiling for a GPU as JAX does, with no GPU at hand."""

import functools
import os
import re
import shutil
import struct
import subprocess
import tempfile

from ..isolation import Skip, isolated

MYPY = False
if MYPY:
    from typing import Any, Dict, List

# A modest GPU, which matters only for its capability.
_TARGET = """
platform_name: "CUDA"
gpu_device_info {
  cuda_compute_capability { major: %s minor: %s }
  core_count: 16 fpus_per_core: 64 clock_rate_ghz: 1
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1024
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_core: 65536
  device_memory_size: 4294967296 memory_bandwidth: 100000000000 l2_cache_size: 1048576
}
"""
_SOURCE = ".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n"
_TOOLCHAIN = re.compile(r"ptxas|libdevice|nvlink|nvJitLink|PTX|cubin")
_TIME_LIMIT = 120


def compile_for(capability):
    # type: (str) -> Dict[str, Any]
    """With XLA itself where the release can do so without a device, and else with its ptxas."""
    result = isolated(functools.partial(_with_xla, capability), _TIME_LIMIT)
    if result["status"] == "failed" and _TOOLCHAIN.search(result["detail"]):
        raise RuntimeError(result["detail"])
    compiler = "XLA" if result["status"] == "passed" else _with_ptxas(capability)
    summary = "%s compiled a kernel for sm_%s" % (compiler, capability.replace(".", ""))
    return {"summary": summary, "compiler": compiler}


def cubin_targets(content):
    # type: (bytes) -> List[int]
    """The number of the GPU, such as 75, for each cubin among these bytes."""
    targets = []
    for match in re.finditer(b"\x7fELF\x02\x01", content):
        abi, machine, flags = struct.unpack_from("<8xB9xH28xI", content, match.start())
        if machine == 190:  # EM_CUDA
            targets.append((flags >> 8 if abi >= 8 else flags) & 0xFF)
    return targets


def _check(content, capability):
    # type: (bytes, str) -> None
    """A cubin also runs on the later GPUs of its generation."""
    wanted = int(capability.replace(".", ""))
    if not any(sm // 10 == wanted // 10 and sm <= wanted for sm in cubin_targets(content)):
        raise RuntimeError("the compiler made no cubin for sm_%d" % wanted)


def _with_xla(capability):
    # type: (str) -> Dict[str, Any]
    # That check asks the driver.
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    import jax
    from jax.experimental import serialize_executable, topologies

    jax.config.update("jax_platforms", "cpu")
    target = _TARGET % tuple(capability.split("."))
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    place = jax.sharding.SingleDeviceSharding(topology.devices[0])
    values = jax.ShapeDtypeStruct((1024,), "float32", sharding=place)
    # The sine comes from libdevice.
    compiled = jax.jit(lambda x: jax.numpy.sin(x) * x).lower(values).compile()
    content = serialize_executable.serialize(compiled)[0]
    if not cubin_targets(content):
        raise Skip("the executable does not show its machine code")
    _check(content, capability)
    return {}


def _with_ptxas(capability):
    # type: (str) -> str
    from jax._src import lib

    roots = re.findall(r"--xla_gpu_cuda_data_dir=(\S+)", os.environ.get("XLA_FLAGS", ""))
    roots = list(filter(None, [getattr(lib, "cuda_path", None)] + roots + ["/usr/local/cuda"]))
    if not any(os.path.exists(root + "/nvvm/libdevice/libdevice.10.bc") for root in roots):
        raise RuntimeError("libdevice is in none of " + ", ".join(roots))
    folders = [root + "/bin" for root in roots] + os.environ.get("PATH", "").split(os.pathsep)
    found = [path for path in (folder + "/ptxas" for folder in folders) if os.access(path, os.X_OK)]
    if not found:
        raise RuntimeError("ptxas is neither on the PATH nor in " + ", ".join(roots))
    folder = tempfile.mkdtemp()
    try:
        with open(os.path.join(folder, "in.ptx"), "w") as source:
            source.write(_SOURCE)
        command = [found[0], "-arch=sm_" + capability.replace(".", ""), "in.ptx", "-o", "out"]
        ptxas = subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE)
        complaint = ptxas.communicate()[1].decode("utf-8", "replace")
        if ptxas.returncode:
            raise RuntimeError(complaint or "ptxas failed")
        with open(os.path.join(folder, "out"), "rb") as cubin:
            _check(cubin.read(), capability)
    finally:
        shutil.rmtree(folder)
    return "XLA's ptxas"
