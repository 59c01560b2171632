"""Change some packages of an existing lock, and keep the rest pinned."""
