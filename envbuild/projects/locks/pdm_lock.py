"""Read ``pdm.lock``, in formats up to 4."""

import re

from msgspec import Struct
from packaging.utils import canonicalize_name

from envbuild.indexes import urls
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import allows_python_series
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import parse_lock_toml
from envbuild.projects.file_format import DependencyFile
from envbuild.projects.locks.dependency_walk import PackageNode, select_needed_packages
from envbuild.projects.locks.lock_values import (
    check_format_version,
    check_package_count,
    convert_lock,
    format_git_url,
    format_path_url,
    parse_package_name,
    parse_sha256_hashes,
    select_names,
    with_subdirectory,
)
from envbuild.projects.locks.locked_package import LockedPackage
from envbuild.projects.metadata.requirement_lists import parse_requirements
from envbuild.projects.pyproject.table_values import get_table
from envbuild.projects.python_range import parse_python_range

_NEWEST_FORMAT = 4
_DEFAULT_GROUP = "default"
_PROJECT_ROOT = re.compile(r"^(?:file:/*)?\$\{PROJECT_ROOT\}/?")


class _File(Struct):
    hash: str
    file: str | None = None
    url: str | None = None


class _Package(Struct):
    name: str
    version: str | None = None
    extras: list[str] = []
    groups: list[str] | None = None
    marker: str | None = None
    dependencies: list[str] = []
    files: list[_File] = []
    git: str | None = None
    revision: str | None = None
    url: str | None = None
    path: str | None = None
    subdirectory: str | None = None
    editable: bool = False


class _Target(Struct):
    requires_python: str = ""


class _Metadata(Struct):
    groups: list[str] = []
    targets: list[_Target] = []
    files: dict[str, list[_File]] = {}


class _PdmLock(Struct):
    metadata: _Metadata
    package: list[_Package] = []


def read_pdm_lock(file: DependencyFile) -> DeclaredDependencies:
    """Return the packages of the default group, and of the selected extras and groups."""
    document = parse_lock_toml(file.text)
    check_format_version(get_table(document, "metadata").get("lock_version"), _NEWEST_FORMAT)
    lock = convert_lock(document, _PdmLock)
    check_package_count(len(lock.package))
    for entry in lock.package:
        # Before format 4.3, the files were listed apart from their packages.
        entry.files = entry.files or lock.metadata.files.get(f"{entry.name} {entry.version}", [])

    selected = {_DEFAULT_GROUP} | select_names(file, lock.metadata.groups)
    if all(entry.groups is not None for entry in lock.package):
        packages = [
            _to_locked_package(entry, file)
            for entry in lock.package
            # A package with extras has a second entry, without them.
            if not entry.extras
            and selected.intersection(map(canonicalize_name, entry.groups or ()))
        ]
    else:
        roots = file.manifest.requirements if file.manifest else None
        packages = select_needed_packages(_list_nodes(lock, file), roots, file.matrix)
    requires_python = _join_targets(lock.metadata.targets, file.matrix)
    return DeclaredDependencies(locked_packages=packages, requires_python=requires_python)


def _list_nodes(lock: _PdmLock, file: DependencyFile) -> list[PackageNode]:
    nodes: dict[tuple[str, str | None], PackageNode] = {}
    for entry in sorted(lock.package, key=lambda entry: bool(entry.extras)):
        package = _to_locked_package(entry, file)
        node = nodes.setdefault((package.name, package.version), PackageNode(package, {}))
        for extra in entry.extras or [""]:
            requirements = node.requirements.setdefault(canonicalize_name(extra), [])
            requirements += parse_requirements(entry.dependencies)
    return list(nodes.values())


def _join_targets(targets: list[_Target], matrix: Matrix) -> str:
    """Return a specifier that allows the Pythons of any of the lock's targets."""
    ranges = list(dict.fromkeys(parse_python_range(target.requires_python) for target in targets))
    if len(ranges) <= 1:
        return "".join(ranges)
    return ",".join(
        f"!={python}.*"
        for python in matrix.pythons
        if not any(allows_python_series(allowed, python) for allowed in ranges)
    )


def _to_locked_package(entry: _Package, file: DependencyFile) -> LockedPackage:
    location = entry.path or entry.url
    url = None
    if entry.git:
        url = format_git_url(entry.git, entry.revision, entry.subdirectory)
    elif location and (entry.path or _PROJECT_ROOT.match(location)):
        url = format_path_url(file.path, _PROJECT_ROOT.sub("", location), editable=entry.editable)
    elif location:
        url = with_subdirectory(location, entry.subdirectory)
    name = parse_package_name(entry.name)
    return LockedPackage(
        name,
        entry.version,
        entry.marker,
        hashes=parse_sha256_hashes(name, (each.hash for each in entry.files)),
        file_names=tuple(each.file or urls.file_name(each.url or "") for each in entry.files),
        url=url,
        dependencies=tuple(each.name for each in parse_requirements(entry.dependencies)),
    )
