"""Expand a project's build matrix into cells, and group the cells that share an image."""
