"""Test XLA, the compiler that JAX uses, by compiling for a GPU on a machine that has no GPU."""

import functools
import os
import re
import shutil
import struct
import subprocess
import tempfile

from ..isolation import Skip, run_isolated

MYPY = False
if MYPY:
    from typing import Any, Dict, List

# A description of a small GPU. Only its compute capability matters.
_TARGET_CONFIG = """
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
_EMPTY_PTX_KERNEL = (
    ".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n"
)
_TOOLCHAIN_ERROR = re.compile(r"ptxas|libdevice|nvlink|nvJitLink|PTX|cubin")
_TIME_LIMIT = 120

_ELF_64_START = b"\x7fELF\x02\x01"
_EM_CUDA = 190
# From this ABI version on, the architecture is the second byte of the flags instead of the first.
_ABI_WITH_SHIFTED_FLAGS = 8


def compile_for(capability):
    # type: (str) -> Dict[str, Any]
    """Compile a test kernel for a compute capability, such as "7.5", without a GPU.

    Some releases of XLA cannot compile without a GPU. For those, test only ptxas, the NVIDIA
    assembler that XLA would call.
    """
    result = run_isolated(functools.partial(_compile_with_xla, capability), _TIME_LIMIT)
    if result["status"] == "failed" and _TOOLCHAIN_ERROR.search(result["detail"]):
        raise RuntimeError(result["detail"])
    if result["status"] == "passed":
        compiler = "XLA"
    else:
        _compile_with_ptxas(capability)
        compiler = "XLA's ptxas"
    summary = "%s compiled a kernel for sm_%s" % (compiler, capability.replace(".", ""))
    return {"summary": summary, "compiler": compiler}


def read_cubin_targets(content):
    # type: (bytes) -> List[int]
    """Return the architecture, such as 75 for sm_75, of each cubin (GPU binary) in ``content``."""
    targets = []
    for match in re.finditer(_ELF_64_START, content):
        abi_version, machine, flags = struct.unpack_from("<8xB9xH28xI", content, match.start())
        if machine != _EM_CUDA:
            continue
        if abi_version >= _ABI_WITH_SHIFTED_FLAGS:
            flags >>= 8
        targets.append(flags & 0xFF)
    return targets


def _check_cubin_target(content, capability):
    # type: (bytes, str) -> None
    """Raise unless these bytes contain a cubin that runs on a GPU of this capability."""
    gpu_sm = int(capability.replace(".", ""))
    for cubin_sm in read_cubin_targets(content):
        # A cubin also runs on later GPUs of the same major version.
        if cubin_sm // 10 == gpu_sm // 10 and cubin_sm <= gpu_sm:
            return
    raise RuntimeError("the compiler made no cubin for sm_%d" % gpu_sm)


def _compile_with_xla(capability):
    # type: (str) -> Dict[str, Any]
    # JAX's check of the CUDA libraries needs a driver.
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    import jax
    from jax.experimental import serialize_executable, topologies

    jax.config.update("jax_platforms", "cpu")
    target = _TARGET_CONFIG % tuple(capability.split("."))
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    values = jax.ShapeDtypeStruct((1024,), "float32", sharding=sharding)
    # The sine function comes from libdevice, so this also checks that XLA finds libdevice.
    compiled = jax.jit(lambda x: jax.numpy.sin(x) * x).lower(values).compile()
    content = serialize_executable.serialize(compiled)[0]
    if not read_cubin_targets(content):
        raise Skip("the executable does not show its machine code")
    _check_cubin_target(content, capability)
    return {}


def _compile_with_ptxas(capability):
    # type: (str) -> None
    """Assemble an empty kernel with the ptxas that XLA would use, and check the cubin."""
    command = [_find_ptxas(), "-arch=sm_" + capability.replace(".", ""), "in.ptx", "-o", "out"]
    folder = tempfile.mkdtemp()
    try:
        with open(os.path.join(folder, "in.ptx"), "w") as source:
            source.write(_EMPTY_PTX_KERNEL)
        ptxas = subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE)
        _, error_output = ptxas.communicate()
        if ptxas.returncode:
            raise RuntimeError(error_output.decode("utf-8", "replace") or "ptxas failed")
        with open(os.path.join(folder, "out"), "rb") as cubin:
            _check_cubin_target(cubin.read(), capability)
    finally:
        shutil.rmtree(folder)


def _find_ptxas():
    # type: () -> str
    """Return the path of the ptxas that XLA would use. Raise if ptxas or libdevice is missing."""
    from jax._src import lib

    cuda_roots = []
    wheel_root = getattr(lib, "cuda_path", None)
    if wheel_root:
        cuda_roots.append(wheel_root)
    cuda_roots += re.findall(r"--xla_gpu_cuda_data_dir=(\S+)", os.environ.get("XLA_FLAGS", ""))
    cuda_roots.append("/usr/local/cuda")
    if not any(os.path.exists(root + "/nvvm/libdevice/libdevice.10.bc") for root in cuda_roots):
        raise RuntimeError("libdevice is in none of " + ", ".join(cuda_roots))

    path_folders = os.environ.get("PATH", "").split(os.pathsep)
    for folder in [root + "/bin" for root in cuda_roots] + path_folders:
        if os.access(folder + "/ptxas", os.X_OK):
            return str(folder + "/ptxas")
    raise RuntimeError("ptxas is neither on the PATH nor in " + ", ".join(cuda_roots))
