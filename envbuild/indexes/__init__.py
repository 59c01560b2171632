"""Read the settings for Python indexes and conda channels, and download packages from them."""
