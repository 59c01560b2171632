"""Define the file names and size limits of a bundle, for both writing and reading one."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from envbuild.model.lock import LOCK_FILE_NAME

RECORD_FILE = "bundle.json"
CHECKSUMS_FILE = "SHA256SUMS"
README_FILE = "README.md"
OUTPUT_FILE = "output.txt"
CERTIFICATE_FILE = "certificate.json"
IMAGE_FILE = "image.tar"
CONTEXT_FOLDER = "context/"
FILES_FOLDER = "files/"
LOCK_FILE = CONTEXT_FOLDER + LOCK_FILE_NAME

MAX_FILES_SIZE = 256_000_000
MAX_PACKAGES_SIZE = 256_000_000
MAX_IMAGE_SIZE = 64_000_000_000
MAX_RECORDS_SIZE = 16_000_000

_DESKTOP_METADATA = re.compile(r"(^|/)(__MACOSX/|\._[^/]*$|\.DS_Store$|Thumbs\.db$)")


def is_desktop_metadata(name: str) -> bool:
    """Return whether a file is one that macOS or Windows adds to a folder, like ``.DS_Store``."""
    return bool(_DESKTOP_METADATA.search(name))


def choose_top_folder(bundle_path: Path) -> str:
    """Return the top-level folder for a new bundle, such as ``bug/`` for ``bug.tar.gz``."""
    stem = bundle_path.name.partition(".")[0]
    stem = re.sub(r"[^A-Za-z0-9_-]+", "-", stem).strip("-")[:60]
    # With one of these names, detect_top_folder or is_desktop_metadata would misread the bundle.
    if not stem or f"{stem}/" in (CONTEXT_FOLDER, FILES_FOLDER, "__MACOSX/"):
        return "bundle/"
    return f"{stem}/"


def detect_top_folder(member_name: str) -> str:
    """Return the top-level folder of a path in a bundle: ``bug/`` for ``bug/bundle.json``.

    Return an empty string if there is none, as can happen when someone repacks a bundle.
    """
    first, slash, _ = member_name.partition("/")
    if slash and f"{first}/" not in (CONTEXT_FOLDER, FILES_FOLDER):
        return f"{first}/"
    return ""


def list_parent_folders(names: Collection[str]) -> set[str]:
    """Return all folders that contain these files. ``a/b/c.py`` gives ``a/b``, ``a`` and ``.``."""
    return {str(parent) for name in names for parent in PurePosixPath(name).parents}
