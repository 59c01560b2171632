"""The extras with which a framework chooses its device, such as ``jax[cuda12]``.

The matrix knows which of these each build takes, so they never reach the solver as written.
"""

import re

_DEVICE_EXTRA = re.compile(
    r"(?:and[-_])?(?:cuda(?P<cuda>[0-9]{2,3})?|cudnn|(?P<cpu>cpu)|gpu)(?:[-_].*)?", re.IGNORECASE
)


def is_device_extra(extra: str) -> bool:
    """Return whether an extra chooses a device."""
    return bool(_DEVICE_EXTRA.fullmatch(extra))


def is_cpu_extra(extra: str) -> bool:
    """Return whether an extra asks for a build without GPU support."""
    match = _DEVICE_EXTRA.fullmatch(extra)
    return bool(match and match["cpu"])


def ordinary_extras(extras: set[str]) -> set[str]:
    """Return the extras that do not choose a device."""
    return {extra for extra in extras if not is_device_extra(extra)}


def cuda_of_extra(extra: str) -> str | None:
    """Return the CUDA version that an extra names: 12 for ``cuda12``, and 11.1 for ``cuda111``."""
    match = _DEVICE_EXTRA.fullmatch(extra)
    if not (match and match["cuda"]):
        return None
    major, minor = match["cuda"][:2], match["cuda"][2:]
    return f"{major}.{minor}" if minor else major
