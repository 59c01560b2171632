"""Helpers that know nothing about GPUs or packages: errors, processes, progress and files."""
