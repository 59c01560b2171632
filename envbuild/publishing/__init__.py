"""Sharing an image: pushing it to a registry, exporting it to a file, and writing its SBOM."""
