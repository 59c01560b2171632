"""Unpack a bundle, change it, and pack it again."""

import hashlib
import io
import json
import tarfile
import zipfile
from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "samples/bundle-1.tar.gz"


def members_of(path=SAMPLE):
    """Return the content of each member, by its name below the top folder."""
    if zipfile.is_zipfile(path) and path.suffix == ".zip":
        with zipfile.ZipFile(path) as zipped:
            return {name.partition("/")[2]: zipped.read(name) for name in zipped.namelist()}
    with tarfile.open(path) as archive:
        return {m.name.partition("/")[2]: archive.extractfile(m).read() for m in archive}


def resealed(members):
    """Return the members with a SHA256SUMS that matches them."""
    lines = [
        f"{hashlib.sha256(content).hexdigest()}  {name}\n"
        for name, content in members.items()
        if name != "SHA256SUMS"
    ]
    return members | {"SHA256SUMS": "".join(lines).encode()}


def edited(members, name, change):
    """Return the members, after ``change`` has modified one JSON member in place."""
    document = json.loads(members[name])
    change(document)
    return members | {name: json.dumps(document).encode()}


def tar_of(members, *headers, top=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            archive.addfile(header(top + name, size=len(content)), io.BytesIO(content))
        for extra in headers:
            archive.addfile(extra)
    return buffer.getvalue()


def header(name, **fields):
    found = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(found, field, value)
    return found


def pack(path, members, *headers, top="bug/"):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(top + name, content)
    else:
        path.write_bytes(tar_of(members, *headers, top=top))
    return path
