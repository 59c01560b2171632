"""NVIDIA's drivers, GPUs, kernels and packages."""
