"""Lock packages that are built from source: sdists, git repositories and local folders."""
