"""Expand a project's build matrix into cells, and the images that they share."""
