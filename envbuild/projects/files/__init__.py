"""Choose which of a project's files are copied into an image or a bundle, or to a worker."""
