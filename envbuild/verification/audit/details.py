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
    """Return ``sm_75 served by PROVIDERS``, or only the providers if the target names no GPU."""
    if not target.capabilities:
        return providers
    return f"{', '.join(map(sm_name, target.capabilities))} served by {providers}"
