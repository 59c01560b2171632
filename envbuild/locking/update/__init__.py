"""Change some packages of an existing lock, and keep its other packages pinned."""
