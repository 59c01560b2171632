"""One module for each framework, which runs the smoke workloads on it."""
