"""Recognise the pip extras that select a GPU or CPU variant, as in ``jax[cuda12]``.

envbuild never passes such an extra to the solver as the user wrote it. It uses the extra that the
compatibility matrix lists for the chosen build.
"""

import re

_DEVICE_EXTRA = re.compile(
    r"(?:and[-_])?(?:cuda(?P<cuda>[0-9]{2,3})?|cudnn|(?P<cpu>cpu)|gpu)(?:[-_].*)?", re.IGNORECASE
)


def is_device_extra(extra: str) -> bool:
    """Return whether an extra selects a GPU or CPU variant, as ``cuda12`` and ``cpu`` do."""
    return bool(_DEVICE_EXTRA.fullmatch(extra))


def is_cpu_extra(extra: str) -> bool:
    """Return whether an extra asks for a build without GPU support."""
    match = _DEVICE_EXTRA.fullmatch(extra)
    return bool(match and match["cpu"])


def ordinary_extras(extras: set[str]) -> set[str]:
    """Return the extras without those that select a GPU or CPU variant, such as ``cuda12``."""
    return {extra for extra in extras if not is_device_extra(extra)}


def cuda_of_extra(extra: str) -> str | None:
    """Return the CUDA version that an extra names: 12 for ``cuda12``, and 11.1 for ``cuda111``."""
    match = _DEVICE_EXTRA.fullmatch(extra)
    if not (match and match["cuda"]):
        return None
    major, minor = match["cuda"][:2], match["cuda"][2:]
    return f"{major}.{minor}" if minor else major
