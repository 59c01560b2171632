"""Format lists of files and GPUs for a check's ``detail``, the message that the user sees."""

from collections.abc import Iterable

from envbuild.matrix.versions import sm_name
from envbuild.model.target import Target


def join_first_few(items: Iterable[str], limit: int = 4) -> str:
    """Join up to ``limit`` distinct items with commas, as in ``a, b, c, d and 2 more``."""
    distinct = list(dict.fromkeys(items))
    text = ", ".join(distinct[:limit])
    if len(distinct) > limit:
        text += f" and {len(distinct) - limit} more"
    return text


def describe_coverage(target: Target, providers: str) -> str:
    """Return a message that names the target's GPU architectures, and what has kernels for them.

    An example is ``sm_75, sm_86 served by libfoo.so``, where ``providers`` is ``libfoo.so``. If the
    target names no GPU, return ``providers`` alone.
    """
    if not target.capabilities:
        return providers
    return f"{', '.join(map(sm_name, target.capabilities))} served by {providers}"
