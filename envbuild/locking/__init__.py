"""Turn a request into a lock: every file of the image, by name and sha256."""
