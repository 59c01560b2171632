"""Read a user's files: requirements, ``pyproject.toml``, conda files and ``envbuild.toml``."""
