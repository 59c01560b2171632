"""What a wheel or a source distribution requires, read without running any of it."""

import hashlib
import re
import tarfile
import zipfile
from contextlib import suppress
from email.parser import HeaderParser
from pathlib import Path

import msgspec

from envbuild.indexes.python_index import File, Index, wheel_metadata
from envbuild.util import home

_COMPILED = re.compile(r"\.(c|cc|cpp|cu|f|f90|pyx|rs)$", re.IGNORECASE)
_DESCRIBING = re.compile(r"[^/]+/(?:(?:src/|lib/)?[^/]+\.egg-info/requires\.txt|PKG-INFO)")
_MAX_TEXT = 2**20
_MAX_METADATA = 2**24


class Metadata(msgspec.Struct, frozen=True):
    requires: tuple[str, ...] = ()
    python: str | None = None
    compiled: bool = False
    """A source distribution with code for a compiler."""
    usable: bool = True


def metadata_of(file: File, index: Index) -> Metadata:
    """Remembered by the file's hash, where its index states one."""
    key = file.sha256 and hashlib.sha256(f"{file.name} {file.sha256}".encode()).hexdigest()
    kept = home.cache_dir("metadata") / f"{key}.json"
    with suppress(OSError, msgspec.MsgspecError):
        return msgspec.json.decode(kept.read_bytes(), type=Metadata)
    if file.tags:
        with index.wheel(file) as archive:
            sizes = (i.file_size for i in archive.infolist() if i.filename.endswith("/METADATA"))
            if max(sizes, default=0) > _MAX_METADATA:
                return Metadata(usable=False)
            found = _from_headers(wheel_metadata(archive))
    else:
        found = _from_source(index.web.download(file.url, file.name, file.sha256))
    if key:
        home.write_atomic(kept, msgspec.json.encode(found))
    return found


def _from_headers(text: str) -> Metadata:
    headers = HeaderParser().parsestr(text)
    return Metadata(tuple(headers.get_all("Requires-Dist", ())), headers.get("Requires-Python"))


def _from_source(path: Path) -> Metadata:
    try:
        members = _members(path)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError):
        return Metadata(usable=False)
    stated = _from_headers(
        next((t for n, t in members.items() if n.endswith("/PKG-INFO") and t), "")
    )
    listed = next((t for n, t in members.items() if n.endswith("/requires.txt") and t), "")
    return Metadata(
        stated.requires or tuple(egg_requirements(listed)),
        stated.python,
        compiled=any(map(_COMPILED.search, members)),
        # Any other build system would need packages that are not in the lock.
        usable=any(re.fullmatch(r"[^/]+/setup\.py", name) for name in members),
    )


def _members(path: Path) -> dict[str, str]:
    """Every name in the archive, with the text of those that describe it."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as zipped:
            found = {
                name: zipped.open(name).read(_MAX_TEXT) if _DESCRIBING.fullmatch(name) else b""
                for name in zipped.namelist()
            }
    else:
        found = {}
        with tarfile.open(path) as archive:
            for member in archive:
                wanted = member.isfile() and _DESCRIBING.fullmatch(member.name)
                file = archive.extractfile(member) if wanted else None
                found[member.name] = file.read(_MAX_TEXT) if file else b""
    return {name: content.decode("utf-8", "replace") for name, content in found.items()}


def egg_requirements(text: str) -> list[str]:
    """setuptools lists them under headings of the form ``[extra:marker]``."""
    requirements, condition = [], ""
    for line in filter(None, map(str.strip, text.splitlines())):
        if line.startswith("["):
            extra, _, marker = line.strip("[]").partition(":")
            parts = [extra and f"extra == '{extra}'", marker and f"({marker})"]
            condition = " and ".join(filter(None, parts))
        else:
            requirements.append(f"{line}; {condition}" if condition else line)
    return requirements
