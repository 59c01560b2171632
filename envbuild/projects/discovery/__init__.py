"""Find the dependency files of a project that has no ``envbuild.toml``."""
