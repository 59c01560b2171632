"""Build and verify the cells of a plan on one machine."""
