"""Check that a workload with correct results ran on the right device, and build its report."""

from . import cuda

MYPY = False
if MYPY:
    from typing import Any, Dict, Optional

    from .adapter import Adapter


class WrongDevice(Exception):
    """Raised if a workload did not run entirely on the requested device."""


def report_success(adapter, description, error):
    # type: (Adapter, str, float) -> Dict[str, Any]
    """Return the report of a passed workload: its GPU, a summary and its peak GPU memory.

    Raise WrongDevice unless every result was computed on the requested device. ``error`` is the
    relative error to show in the summary.
    """
    if not adapter.devices_used:
        raise WrongDevice("the framework did not show where it ran")
    on_gpu = adapter.device == "gpu"
    if adapter.devices_used != {adapter.device}:
        if on_gpu:
            raise WrongDevice("it fell back to the CPU")
        raise WrongDevice("it ran on a GPU, but the CPU was requested")

    gpu_name = cuda.query_current_gpu()["name"] if on_gpu else None
    summary = "%s on the %s, error %.0e" % (description, gpu_name or "CPU", error)
    facts = {"gpu": gpu_name, "summary": summary}  # type: Dict[str, Any]
    peak_memory = _read_peak_gpu_memory(adapter) if on_gpu else None
    if peak_memory:
        facts["peak_gpu_memory"] = peak_memory
    return facts


def _read_peak_gpu_memory(adapter):
    # type: (Adapter) -> Optional[int]
    try:
        return int(adapter.peak_gpu_memory())
    except Exception:
        # Some releases and allocators do not measure it, which is not a fault of the image.
        return None
