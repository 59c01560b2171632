"""Compute attention with xFormers, which has no CPU mode."""

from .shared_steps import check_attention

MYPY = False
if MYPY:
    from typing import Any, Dict


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check the forward pass of attention in float16."""
    import xformers.ops

    return check_attention(xformers.ops.memory_efficient_attention, device)
