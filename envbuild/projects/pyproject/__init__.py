"""Read the dependencies in a ``pyproject.toml``, for pip, uv, Poetry and PDM."""
