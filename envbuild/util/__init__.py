"""Helpers that know nothing about GPUs or images: errors, processes, progress and files."""
