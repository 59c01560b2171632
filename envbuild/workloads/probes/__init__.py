"""Probes that report what an image holds: packages, libraries and GPU kernels."""
