"""Check a machine's driver, GPUs, container engine and free disk space."""
