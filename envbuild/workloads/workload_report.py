"""What a workload that got its numbers right reports."""

from . import cuda

MYPY = False
if MYPY:
    from typing import Any, Dict, Optional

    from .adapter import Adapter


class WrongDevice(Exception):
    """The work was not seen to be done where it was asked for."""


def report(adapter, what, error):
    # type: (Adapter, str, float) -> Dict[str, Any]
    """A workload's facts, if all of it ran on the adapter's device."""
    if not adapter.places:
        raise WrongDevice("the framework did not show where it ran")
    on_gpu = adapter.device == "gpu"
    if adapter.places != {adapter.device}:
        raise WrongDevice("it fell back to the CPU" if on_gpu else "it ran on a GPU, unasked")
    gpu = cuda.working_gpu()["name"] if on_gpu else None
    where = "the " + gpu if gpu else "the CPU"
    facts = {"gpu": gpu, "summary": "%s on %s, error %.0e" % (what, where, error)}
    peak = _peak(adapter) if on_gpu else None
    return dict(facts, peak_gpu_memory=peak) if peak else facts


def _peak(adapter):
    # type: (Adapter) -> Optional[int]
    try:
        return int(adapter.peak_gpu_memory())
    except Exception:
        # Releases and allocators differ in whether they count, and none is unsound for that.
        return None
