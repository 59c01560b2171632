"""Compute ``a * x + y`` for float32 tensors, on the CPU or on a GPU."""

import torch

from saxpy import _C  # noqa: F401  Loading it registers the operator.


def saxpy(a: float, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.ops.saxpy.saxpy(a, x.contiguous(), y.contiguous())
