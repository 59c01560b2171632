"""Turn the shared functions of ``jobs.py`` into workloads for one framework.

Each ``NAME_smoke.py`` uses this module to build its lists ``QUICK`` and ``FULL``, from which the
option ``--workloads`` chooses.
"""

import functools

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Sequence

    from .adapter import Adapter

    # Both take the device: "cpu" or "gpu".
    Workload = Callable[[str], Dict[str, Any]]
    AdapterClass = Callable[[str], Adapter]

INFERENCE = ("matmul", "conv", "half", "unet", "conv3d", "lenet")
TRAINING = INFERENCE + ("train",)


def workloads(adapter_class, names):
    # type: (AdapterClass, Sequence[str]) -> List[Workload]
    """Return a workload for each function of ``jobs.py`` in ``names``, such as "matmul".

    Each workload takes only the device, and runs on the framework of ``adapter_class``.
    """
    return [_bind_workload(adapter_class, name) for name in names]


def _bind_workload(adapter_class, name):
    # type: (AdapterClass, str) -> Workload
    def workload(device):
        # type: (str) -> Dict[str, Any]
        # This imports NumPy. It is done in the job's process, so a broken NumPy fails only the job.
        from . import jobs

        job = getattr(jobs, name)
        return dict(job(functools.partial(adapter_class, device), device))

    workload.__name__ = name
    if name == "conv":
        add_cudnn_check(workload, adapter_class)
    return workload


def add_cudnn_check(workload, adapter_class):
    # type: (Any, AdapterClass) -> None
    """Make ``supervise.py`` check that cuDNN is used, after this workload passes on a GPU."""
    workload.uses_cudnn = lambda: adapter_class("gpu").uses_cudnn()
