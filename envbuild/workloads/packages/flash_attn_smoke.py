"""Compute attention with FlashAttention, which has no CPU mode."""

from .shared_steps import check_attention

MYPY = False
if MYPY:
    from typing import Any, Dict


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check the forward pass of attention in float16."""
    import flash_attn

    return check_attention(flash_attn.flash_attn_func, device)
