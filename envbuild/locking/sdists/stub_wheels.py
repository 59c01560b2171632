"""Write stub wheels: wheels that have the metadata of a source package, but no code.

uv would run a source package's ``setup.py`` to learn its requirements. To prevent that, the solver
gets the stub in place of the source package.
"""

import hashlib
import io
import zipfile
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement

from envbuild.locking.sdists.source_package import SourcePackage
from envbuild.projects.metadata.requirement_lists import extras_in_markers, parse_requirements
from envbuild.util.file_writing import write_atomic
from envbuild.util.paths import cache_dir


def stub_file_name(name: str, version: str) -> str:
    """Return the file name of a stub wheel. Its tags suit every Python."""
    return f"{name.replace('-', '_')}-{version}-py2.py3-none-any.whl"


def write_source_stub(name: str, source: SourcePackage) -> Path:
    """Write a wheel with only a source package's metadata to the cache, and return its path.

    Each source package gets a different folder, so the folder's name identifies the package.
    """
    requirements = parse_requirements(source.description.requirements)
    for requirement in requirements:
        # Drop the URL, or uv would download and build that dependency. The dependency is added to
        # the request separately, with a stub of its own.
        requirement.url = None
    requirement_fields = format_stub_requirements(source.description.requires_python, requirements)
    content = _build_stub_wheel(name, source.version, requirement_fields)
    folder = cache_dir("stubs", hashlib.sha256(repr(source).encode()).hexdigest()[:16])
    return _write_if_changed(folder / stub_file_name(name, source.version), content)


def write_installed_stub(name: str, version: str) -> Path:
    """Write a stub that requires nothing, as for a package of conda's, and return its path."""
    path = cache_dir("stubs", "conda") / stub_file_name(name, version)
    return _write_if_changed(path, _build_stub_wheel(name, version, requirement_fields=""))


def _write_if_changed(path: Path, content: bytes) -> Path:
    if not path.exists() or path.read_bytes() != content:
        write_atomic(path, content)
    return path


def format_stub_header(name: str, version: str) -> str:
    """Return the first lines of a stub's ``METADATA``."""
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"


def format_stub_requirements(
    requires_python: str | None, requirements: Sequence[Requirement]
) -> str:
    """Return the ``Requires-*`` and ``Provides-Extra`` lines of a stub wheel's ``METADATA``."""
    lines = []
    if requires_python:
        lines.append(f"Requires-Python: {' '.join(requires_python.split())}")
    lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
    lines += [f"Provides-Extra: {extra}" for extra in sorted(extras_in_markers(requirements))]
    return "".join(f"{line}\n" for line in lines)


def _build_stub_wheel(name: str, version: str, requirement_fields: str) -> bytes:
    dist_info = f"{name.replace('-', '_')}-{version}.dist-info"
    files = {
        "METADATA": format_stub_header(name, version) + requirement_fields,
        "WHEEL": "Wheel-Version: 1.0\n",
        "RECORD": "",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for file_name, text in files.items():
            # A ZipInfo has a fixed date, so the same stub always has the same bytes.
            archive.writestr(zipfile.ZipInfo(f"{dist_info}/{file_name}"), text)
    return buffer.getvalue()
