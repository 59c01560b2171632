"""Print the requirements whose wheels have different files at the same path.

Usage: overlaps.py REQUIREMENTS SITE_PACKAGES

uv unpacks wheels in parallel, so chance would decide which file remains.
"""

import os
import re
import sys


def normalize_name(name: str) -> str:
    """Return a package's name in the form that the lock uses."""
    return re.sub(r"[-_.]+", "-", name).lower()


def find_overlapping_packages(site: str, names: set[str]) -> set[str]:
    """Return those of these installed packages whose RECORD files disagree about a path."""
    versions_by_path: dict[bytes, dict[str, bytes]] = {}
    for folder in os.listdir(site):
        name = normalize_name(folder.removesuffix(".dist-info").rpartition("-")[0])
        if folder.endswith(".dist-info") and name in names:
            with open(f"{site}/{folder}/RECORD", "rb") as record:
                for row in record:
                    path, *hash_and_size = row.rstrip().rsplit(b",", 2)
                    versions_by_path.setdefault(path, {})[name] = b"".join(hash_and_size)
    overlapping: set[str] = set()
    for version_by_package in versions_by_path.values():
        if len(set(version_by_package.values())) > 1:
            overlapping.update(version_by_package)
    return overlapping


def main() -> None:
    listing, site = sys.argv[1:]
    with open(listing) as file:
        lines = {line.split()[0].partition("=")[0]: line for line in file}
    for name in sorted(find_overlapping_packages(site, set(lines))):
        sys.stdout.write(lines[name])


if __name__ == "__main__":
    main()
