"""Compare torch's fused attention with its formula, on the device given as an argument."""

import sys

import torch

torch.manual_seed(0)
query, key, value = torch.randn(3, 2, 4, 64, 32, dtype=torch.float64)
expected = torch.softmax(query @ key.mT / 32**0.5, dim=-1) @ value
inputs = (tensor.to(sys.argv[1], torch.float32) for tensor in (query, key, value))
found = torch.nn.functional.scaled_dot_product_attention(*inputs)
torch.testing.assert_close(found.cpu().double(), expected, atol=1e-4, rtol=1e-4)
print(f"torch {torch.__version__} agrees on {found.device}")
