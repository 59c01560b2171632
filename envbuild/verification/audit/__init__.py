"""Check an image's packages and binaries against the target. Needs no GPU."""
