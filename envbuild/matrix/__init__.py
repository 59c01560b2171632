"""The compatibility matrix: reads and validates the facts in ``matrices/``."""
