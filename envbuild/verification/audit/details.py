"""Format the lists that appear in the ``detail`` of a check."""

from collections.abc import Iterable

from envbuild.matrix.versions import sm_name
from envbuild.model.target import Target


def join_first_few(items: Iterable[str], limit: int = 4) -> str:
    """Join the first distinct items with commas, and say how many more there are."""
    distinct = list(dict.fromkeys(items))
    text = ", ".join(distinct[:limit])
    if len(distinct) > limit:
        text += f" and {len(distinct) - limit} more"
    return text


def describe_coverage(target: Target, providers: str) -> str:
    """Say what has kernels for the target's GPUs, as in ``sm_75, sm_86 served by libfoo.so``.

    ``providers`` is the text after "served by". If the target names no GPU, only that is returned.
    """
    if not target.capabilities:
        return providers
    return f"{', '.join(map(sm_name, target.capabilities))} served by {providers}"
