"""Read and write ``envbuild-files.json``, the manifest of the files that envbuild put in a folder.

The manifest holds each file's checksum. With it, envbuild can tell its own unedited files from the
user's, even on another machine.
"""

import hashlib
from pathlib import Path
from typing import Literal

import msgspec

from envbuild.util.file_writing import FileContent, write_atomic

MANIFEST_NAME = "envbuild-files.json"


class _OutputManifest(msgspec.Struct):
    schema: Literal[1]
    files: dict[str, list[str]]
    """The sha256 of each file, by relative path.

    A list normally has one entry. While its file is being replaced, it has the old and the new one.
    """


def read_manifest(folder: Path) -> dict[str, list[str]]:
    """Return the recorded checksums by relative path, or ``{}`` if there is no valid manifest."""
    path = folder / MANIFEST_NAME
    if path.is_symlink() or not path.is_file():
        return {}
    try:
        files = msgspec.json.decode(path.read_bytes(), type=_OutputManifest).files
    except (msgspec.MsgspecError, UnicodeError):
        return {}
    # The folder may come from an untrusted person, so ignore the paths that lead out of it.
    return {name: checksums for name, checksums in files.items() if _stays_inside(name)}


def write_manifest(folder: Path, files: dict[str, list[str]]) -> None:
    """Replace a folder's manifest with these checksums."""
    document = msgspec.json.encode(_OutputManifest(1, dict(sorted(files.items()))))
    write_atomic(folder / MANIFEST_NAME, msgspec.json.format(document) + b"\n")


def content_sha256(content: FileContent) -> str:
    """Return the sha256 of some bytes or of a file."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stays_inside(name: str) -> bool:
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))
