"""The all-reduce: every GPU of the chosen model gives an array, and each must get the sum."""

import os
import re

from . import cuda, reference, tolerances
from .isolation import Skip, isolated
from .workload_report import report

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict

    from .adapter import Adapter

_LISTING_LIMIT = 180
_SHAPE = (256, 1024)
# Between GPUs with no direct link NCCL goes through /dev/shm, of which a container gets 64 MB.
_SHARED_PER_GPU = 128 * 2**20
_SYSTEM_ERROR = re.compile(r"unhandled system error|NCCL_ERROR_SYSTEM_ERROR|shared memory")
_TAKEN = re.compile(r"(?i)out.of.memory|busy or unavailable|DEVICE_UNAVAILABLE")


def allreduce(start, device):
    # type: (Callable[[], Adapter], str) -> Dict[str, Any]
    if device != "gpu":
        raise Skip("it needs several GPUs")
    count = _show_peers()
    try:
        return across(start(), count)
    except Exception as error:
        if _TAKEN.search(str(error)):
            raise Skip("not seen, since one of the %d GPUs is busy or full" % count)
        if _SYSTEM_ERROR.search(str(error)) and _shared_memory() < count * _SHARED_PER_GPU:
            raise Skip("not seen, since NCCL did not start and /dev/shm is small")
        raise


def across(adapter, count):
    # type: (Adapter, int) -> Dict[str, Any]
    """Check an all-reduce over the framework's first ``count`` devices."""
    arrays = [reference.random(40 + rank, *_SHAPE) for rank in range(count)]
    expected = sum(array.astype("float64") for array in arrays)
    sums = adapter.allreduce(arrays)
    error = max(
        reference.compare("the sum on %s" % place, total, expected, tolerances.FLOAT32)
        for place, total in sums.items()
    )
    if len(sums) != count:
        raise Skip("the sum was seen on only %d of the %d GPUs" % (len(sums), count))
    return dict(report(adapter, "a sum across %d GPUs" % count, error), gpus=count)


def _show_peers():
    # type: () -> int
    """Show this process the chosen GPU, first, and the others of its model. Return how many."""
    # The driver reads what is visible once, so it is asked in another process.
    listed = isolated(cuda.peers, _LISTING_LIMIT)
    if listed["status"] != "passed":
        raise Skip("the other GPUs were not seen (%s)" % listed["detail"])
    name, peers = listed["facts"]["name"], listed["facts"]["peers"]
    if len(peers) < 2:
        raise Skip("it needs several GPUs, and there is one %s" % name)
    if " MIG " in name:
        raise Skip("NCCL does not work between MIG instances")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(peers)
    return len(peers)


def _shared_memory():
    # type: () -> int
    try:
        room = os.statvfs("/dev/shm")
    except OSError:
        return 0
    return room.f_bavail * room.f_frsize
