"""Turn a request into a lock, which pins every package file of an image by name and SHA-256."""
