"""Read Debian's mirrors: find one, check its signed index, and download its packages."""
