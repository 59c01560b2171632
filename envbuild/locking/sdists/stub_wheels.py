"""Wheels that hold nothing but a source's metadata, and stand in for it while solving.

Given the source itself, uv would run its ``setup.py`` on this machine.
"""

import datetime
import hashlib
import io
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from envbuild.locking.sdists.build_requirements import Description
from envbuild.locking.solvers.resolvelib_solver import parsed
from envbuild.model.lock import Origin
from envbuild.util import home

UNKNOWN_VERSION = "0"


class Source(NamedTuple):
    """A file to build a package from."""

    description: Description
    origin: Origin
    file: str
    sha256: str
    size: int
    url: str | None = None
    """Where anybody can get it, if that is not an index."""
    subdirectory: str | None = None
    editable: bool = False
    mounted: str | None = None
    day: datetime.date | None = None
    """When it was published or committed."""


def stub_name(name: str, version: str) -> str:
    """The file name of a stub wheel, which installers accept for any Python."""
    return f"{name.replace('-', '_')}-{version}-py2.py3-none-any.whl"


def kept_stub(name: str, version: str, source: Source) -> Path:
    """Write the stub wheel for one source, at a path that does not change."""
    folder = home.cache_dir("stubs", hashlib.sha256(repr(source).encode()).hexdigest()[:16])
    path = folder / stub_name(name, version)
    said = source.description
    requires = parsed(said.requires)
    for item in requires:
        # uv would follow it, and build what it finds. The request names that source itself.
        item.url = None
    content = _stub(name, version, stub_requirements(said.python, requires))
    if not path.exists() or path.read_bytes() != content:
        home.write_atomic(path, content)
    return path


def write_empty_stub(folder: Path, name: str) -> Path:
    """Write a stub wheel that requires nothing."""
    path = folder / stub_name(name, UNKNOWN_VERSION)
    path.write_bytes(_stub(name, UNKNOWN_VERSION, ""))
    return path


def stub_header(name: str, version: str) -> str:
    """The first lines of a stub's ``METADATA``."""
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"


def stub_requirements(python: str | None, requires: Iterable[Requirement]) -> str:
    """The rest of a stub's ``METADATA``."""
    lines = [f"Requires-Python: {' '.join(python.split())}"] if python else []
    extras: set[str] = set()
    for item in requires:
        lines.append(f"Requires-Dist: {item}")
        extras.update(re.findall(r'extra == "([\w.-]+)"', str(item.marker)))
    return "\n".join([*lines, *(f"Provides-Extra: {extra}" for extra in sorted(extras)), ""])


def _stub(name: str, version: str, requirements: str) -> bytes:
    start = f"{name.replace('-', '_')}-{version}"
    metadata = stub_header(name, version) + requirements
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo(f"{start}.dist-info/METADATA"), metadata)
        archive.writestr(zipfile.ZipInfo(f"{start}.dist-info/WHEEL"), "Wheel-Version: 1.0\n")
        archive.writestr(zipfile.ZipInfo(f"{start}.dist-info/RECORD"), "")
    return buffer.getvalue()
