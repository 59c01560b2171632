"""The extras with which a framework chooses its device, such as ``jax[cuda12]``."""

import re

DEVICE_EXTRA = re.compile(
    r"(?:and[-_])?(?:cuda(?P<cuda>[0-9]{2,3})?|cudnn|(?P<cpu>cpu)|gpu)(?:[-_].*)?", re.IGNORECASE
)
"""The matrix knows which of these a build takes, so they never reach the solver as written."""


def ordinary_extras(extras: set[str]) -> set[str]:
    """Return the extras that choose no device."""
    return {extra for extra in extras if not DEVICE_EXTRA.fullmatch(extra)}


def cuda_of_extra(extra: str) -> str | None:
    """Return the CUDA version that an extra names: 12 for ``cuda12``, and 11.1 for ``cuda111``."""
    found = DEVICE_EXTRA.fullmatch(extra)
    if not (found and found["cuda"]):
        return None
    major, minor = found["cuda"][:2], found["cuda"][2:]
    return f"{major}.{minor}" if minor else major


def is_cpu_extra(extra: str) -> bool:
    found = DEVICE_EXTRA.fullmatch(extra)
    return bool(found and found["cpu"])
