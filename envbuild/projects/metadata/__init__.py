"""Read the name, version and dependencies of a package without running its code."""
