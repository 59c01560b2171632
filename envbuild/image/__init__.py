"""From a lock to an image: its layers, its Dockerfile, building it, running it and pruning it."""
