"""Turn a lock into a Dockerfile and an image, and run, list and prune images."""
