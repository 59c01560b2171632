"""Pass GPUs through to a container."""
