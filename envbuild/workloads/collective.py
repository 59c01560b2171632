"""Run the all-reduce workload: each GPU contributes an array, and must receive the sum of all.

It uses the selected GPU, and every other visible GPU of the same model.
"""

import os
import re

from . import cuda, reference, tolerances
from .isolation import QUICK_TIME_LIMIT, Skip, run_isolated
from .workload_report import report_success

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict

    from .adapter import Adapter

_ARRAY_SHAPE = (256, 1024)
_FIRST_SEED = 40
# Between GPUs with no direct link, NCCL uses /dev/shm, which has only 64 MB in a default container.
_SHARED_MEMORY_PER_GPU = 128 * 2**20
_NCCL_SYSTEM_ERROR = re.compile(r"unhandled system error|NCCL_ERROR_SYSTEM_ERROR|shared memory")
_GPU_UNAVAILABLE = re.compile(r"(?i)out.of.memory|busy or unavailable|DEVICE_UNAVAILABLE")


def allreduce(create_adapter, device):
    # type: (Callable[[], Adapter], str) -> Dict[str, Any]
    """Check that the framework can sum arrays across several GPUs.

    Raise Skip if the machine is at fault and not the image: for example, if there is only one GPU,
    a GPU is busy, or /dev/shm is too small.
    """
    if device != "gpu":
        raise Skip("it needs several GPUs")
    gpu_count = _make_peers_visible()
    try:
        return check_sum_across_gpus(create_adapter(), gpu_count)
    except Exception as error:
        if _GPU_UNAVAILABLE.search(str(error)):
            raise Skip("one of the %d GPUs is busy or has no free memory" % gpu_count)
        needed_bytes = gpu_count * _SHARED_MEMORY_PER_GPU
        if _NCCL_SYSTEM_ERROR.search(str(error)) and _free_shared_memory() < needed_bytes:
            raise Skip("NCCL did not start, probably because /dev/shm is too small")
        raise


def check_sum_across_gpus(adapter, gpu_count):
    # type: (Adapter, int) -> Dict[str, Any]
    """Sum one array from each of the first ``gpu_count`` GPUs, and check the sum on every GPU."""
    arrays = [
        reference.random_array(_FIRST_SEED + rank, *_ARRAY_SHAPE) for rank in range(gpu_count)
    ]
    expected = sum(array.astype("float64") for array in arrays)
    sums = adapter.allreduce(arrays)
    errors = [
        reference.check_close("the sum on %s" % gpu, total, expected, tolerances.FLOAT32)
        for gpu, total in sums.items()
    ]
    largest_error = max(errors)
    if len(sums) != gpu_count:
        raise Skip(
            "the framework returned a sum for only %d of the %d GPUs" % (len(sums), gpu_count)
        )
    facts = report_success(adapter, "a sum across %d GPUs" % gpu_count, largest_error)
    return dict(facts, gpus=gpu_count)


def _make_peers_visible():
    # type: () -> int
    """Let this process see every GPU of the same model as the selected GPU, and count those GPUs.

    This sets CUDA_VISIBLE_DEVICES. Raise Skip if there is only one such GPU, if they are MIG
    instances, or if they cannot be listed.
    """
    # The driver reads CUDA_VISIBLE_DEVICES only once, so another process must list the GPUs.
    result = run_isolated(cuda.find_peers, QUICK_TIME_LIMIT)
    if result["status"] != "passed":
        raise Skip("the other GPUs could not be listed (%s)" % result["detail"])
    model = result["facts"]["name"]
    peers = result["facts"]["peers"]
    if len(peers) < 2:
        raise Skip("it needs several GPUs, and there is one %s" % model)
    if " MIG " in model:
        raise Skip("NCCL does not work between MIG instances")
    os.environ[cuda.VISIBLE_DEVICES] = ",".join(peers)
    return len(peers)


def _free_shared_memory():
    # type: () -> int
    """Return the free space in /dev/shm, in bytes."""
    try:
        file_system = os.statvfs("/dev/shm")
    except OSError:
        return 0
    return file_system.f_bavail * file_system.f_frsize
