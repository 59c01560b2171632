"""Everything that envbuild prints."""
