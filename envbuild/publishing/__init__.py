"""Share an image: push it to a registry, export it to a file, or list its packages in an SBOM."""
