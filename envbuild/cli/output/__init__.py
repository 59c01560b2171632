"""Everything that envbuild prints: results, refusals and progress."""
