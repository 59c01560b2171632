"""Derive rows of the compatibility matrix from new releases' wheels, for ``envbuild refresh``."""
