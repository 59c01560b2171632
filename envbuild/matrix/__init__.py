"""Load and validate the compatibility matrix: the data on GPUs and builds in ``matrices/``."""
