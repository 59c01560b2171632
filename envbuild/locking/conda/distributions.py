"""Find the Python distributions that conda packages install, from the packages' own file lists."""

import re
from collections.abc import Sequence
from contextlib import suppress
from email.parser import HeaderParser
from pathlib import Path
from typing import NamedTuple

import msgspec
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from envbuild.compatibility.requested_frameworks import find_owning_framework
from envbuild.indexes.conda_solver import CondaRecord, CondaSolver
from envbuild.matrix.tables import Matrix
from envbuild.projects.conda.package_names import find_index_name
from envbuild.projects.metadata.requirement_lists import parse_requirements
from envbuild.util.file_writing import write_atomic
from envbuild.util.paths import cache_dir

_NAME_AND_VERSION = re.compile(
    r"site-packages/(?P<name>[A-Za-z0-9][\w.]*[A-Za-z0-9]|[A-Za-z0-9])"
    r"-(?P<version>[0-9][\w.+!]*?)(-py[\w.-]+)?\.(dist-info|egg)",
    re.ASCII,
)
# The file list of a .tar.bz2 package can be read only by downloading all of it.
_MAX_DOWNLOAD_BYTES = 100_000_000


class CondaDistribution(NamedTuple):
    """A Python distribution that a conda package installs."""

    record: CondaRecord
    version: str
    """The version to hold it at while the wheels are solved."""
    installed_version: str | None
    """The version in its metadata. None if it has none, so that pip does not know of it."""
    metadata_path: str | None = None


def find_distributions(
    records: Sequence[CondaRecord], solver: CondaSolver, matrix: Matrix
) -> dict[str, CondaDistribution]:
    """Return the distributions that the packages install, by their names on the Python index."""
    python_packages = [record for record in records if "python" in record.dependency_names]
    too_large = [
        record
        for record in python_packages
        if record.file.endswith(".bz2") and record.size > _MAX_DOWNLOAD_BYTES
        if find_index_name(record.name, matrix)
    ]
    listed = [record for record in python_packages if record not in too_large]
    paths = _list_metadata_files(listed, solver)

    distributions: dict[str, CondaDistribution] = {}
    for record in listed:
        for path in paths[record.file]:
            match = _NAME_AND_VERSION.search(path)
            if not match:
                continue
            name = canonicalize_name(match["name"])
            # conda's frameworks have versions such as 2.5.1.post303 or 2.0.0a0+git1234, and some
            # packages are built with no version at all.
            prefers_conda = find_owning_framework(name, matrix) or match["version"] == "0.0.0"
            candidates = [match["version"], record.version]
            version = _first_valid(candidates[::-1] if prefers_conda else candidates)
            distributions[name] = CondaDistribution(record, version, match["version"], path)
    for record in python_packages:
        # Some packages have no metadata, as older releases of RDKit and OpenCV.
        index_name = None if paths.get(record.file) else find_index_name(record.name, matrix)
        if index_name and index_name not in distributions:
            installed = record.version if record in too_large else None
            version = _first_valid([record.version])
            distributions[index_name] = CondaDistribution(record, version, installed)
    return distributions


def read_requirements(distribution: CondaDistribution, solver: CondaSolver) -> list[Requirement]:
    """Return the requirements in a distribution's metadata, including those of its extras."""
    if distribution.metadata_path is None:
        return []
    text = solver.read_file(distribution.record, distribution.metadata_path)
    return parse_requirements(HeaderParser().parsestr(text).get_all("Requires-Dist", []))


def _first_valid(versions: Sequence[str]) -> str:
    for version in versions:
        with suppress(InvalidVersion):
            return str(Version(version))
    return "0"


def _list_metadata_files(
    records: Sequence[CondaRecord], solver: CondaSolver
) -> dict[str, list[str]]:
    """Return the metadata files of each package by its file name. Answers are cached by hash."""
    paths = {}
    for record in records:
        with suppress(OSError, msgspec.DecodeError):
            content = _cache_path(record).read_bytes()
            paths[record.file] = msgspec.json.decode(content, type=list[str])
    missing = [record for record in records if record.file not in paths]
    if missing:
        for record, listed in zip(missing, solver.list_metadata_files(missing), strict=True):
            paths[record.file] = listed
            if record.sha256:
                write_atomic(_cache_path(record), msgspec.json.encode(listed))
    return paths


def _cache_path(record: CondaRecord) -> Path:
    return cache_dir("conda-metadata") / f"{record.sha256}.json"
