"""Parse and reason about NVIDIA's driver versions, GPU names, kernels and package names."""
