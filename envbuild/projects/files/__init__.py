"""Choose which of a project's files are copied into an image, a bundle or a worker."""
