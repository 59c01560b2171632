"""Make a lock from an installed virtual or conda environment."""
