"""Detect the GPUs and driver of this machine, or read them from pasted output."""
