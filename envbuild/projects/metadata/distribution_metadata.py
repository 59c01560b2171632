"""Read and cache the requirements of a wheel or an sdist that an index offers."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec

from envbuild.indexes.python_index import IndexFile, PackageIndexes
from envbuild.matrix.tables import Matrix
from envbuild.projects.metadata.core_metadata import parse_core_metadata, read_wheel_metadata
from envbuild.projects.metadata.source_files import has_compiled_code, read_archive_files
from envbuild.projects.metadata.source_metadata import read_source_metadata
from envbuild.util.errors import BadInputError
from envbuild.util.file_writing import write_atomic
from envbuild.util.paths import cache_dir

_MAX_METADATA_BYTES = 2**24


class DistributionMetadata(msgspec.Struct, frozen=True):
    """The metadata of a wheel or sdist that the dependency solver needs. It is cached as JSON."""

    requirements: tuple[str, ...] = msgspec.field(name="requires")
    extras: tuple[str, ...]
    requires_python: str | None = msgspec.field(name="python", default=None)
    has_compiled_code: bool = msgspec.field(name="compiled", default=False)
    """Whether an sdist contains code that needs a compiler. Always False for a wheel."""
    is_installable: bool = msgspec.field(name="usable", default=True)
    """False if the file cannot be read, or is an sdist that has no ``setup.py``."""


_UNREADABLE = DistributionMetadata(requirements=(), extras=(), is_installable=False)


def read_distribution_metadata(
    file: IndexFile, index: PackageIndexes, matrix: Matrix
) -> DistributionMetadata:
    """Return a file's metadata. It is cached on disk if the index gives the file's hash."""
    if not file.sha256:
        return _download_metadata(file, index, matrix)
    key = hashlib.sha256(f"{file.name} {file.sha256}".encode()).hexdigest()
    cache_path = cache_dir("metadata") / f"{key}.json"
    with suppress(OSError, msgspec.MsgspecError):
        return msgspec.json.decode(cache_path.read_bytes(), type=DistributionMetadata)
    metadata = _download_metadata(file, index, matrix)
    write_atomic(cache_path, msgspec.json.encode(metadata))
    return metadata


def _download_metadata(
    file: IndexFile, index: PackageIndexes, matrix: Matrix
) -> DistributionMetadata:
    if not file.tags:
        return _read_sdist_metadata(index.http.download(file.url, file.name, file.sha256), matrix)
    with index.open_wheel(file) as archive:
        for info in archive.infolist():
            if info.filename.endswith("/METADATA") and info.file_size > _MAX_METADATA_BYTES:
                return _UNREADABLE
        core = parse_core_metadata(read_wheel_metadata(archive))
    return DistributionMetadata(core.requirements, core.extras, core.requires_python)


def _read_sdist_metadata(path: Path, matrix: Matrix) -> DistributionMetadata:
    try:
        files = read_archive_files(path)
        declared = read_source_metadata(files, matrix)
    except BadInputError:
        return _UNREADABLE
    return DistributionMetadata(
        requirements=declared.requirements or (),
        extras=tuple(declared.extras or ()),
        requires_python=declared.requires_python,
        has_compiled_code=has_compiled_code(files),
        # Any other build system would need packages that are not in the lock.
        is_installable="setup.py" in files,
    )
