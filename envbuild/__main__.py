"""The entry point for ``python -m envbuild``."""

from envbuild.cli.app import main

main()
