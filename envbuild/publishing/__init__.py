"""Push an image to a registry, export it to a file, and write its SBOM."""
