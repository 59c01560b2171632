"""Probes that report what an image contains: packages, libraries and GPU kernels."""
