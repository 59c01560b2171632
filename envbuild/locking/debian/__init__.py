"""Choose and pin the Debian packages of an image."""
