"""Read the lock files of other tools: uv, Poetry, PDM, Pipenv and ``pylock.toml``."""
