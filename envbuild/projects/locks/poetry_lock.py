"""Read ``poetry.lock``, in formats 1.0 to 2.1."""

import re
from typing import Any

from msgspec import Struct
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import parse_lock_toml
from envbuild.projects.file_format import DependencyFile
from envbuild.projects.locks.dependency_walk import PackageNode, select_needed_packages
from envbuild.projects.locks.lock_values import (
    apply_selection,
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
from envbuild.projects.pyproject.poetry import MAIN_GROUP, PoetryDependency
from envbuild.projects.pyproject.poetry_versions import to_python_specifier
from envbuild.projects.pyproject.table_values import get_table
from envbuild.util.errors import BadInputError

_NEWEST_FORMAT = 2
_MAIN = "main"

_Constraint = str | dict[str, Any]


class _File(Struct):
    file: str
    hash: str


class _Source(Struct):
    url: str
    type: str = "legacy"
    reference: str | None = None
    resolved_reference: str | None = None
    subdirectory: str | None = None


class _Package(Struct):
    name: str
    version: str
    optional: bool = False
    category: str = _MAIN
    groups: list[str] | None = None
    markers: str | dict[str, str] | None = None
    develop: bool = False
    files: list[_File] = []
    source: _Source | None = None
    dependencies: dict[str, _Constraint | list[_Constraint]] = {}
    extras: dict[str, list[str]] = {}


class _Metadata(Struct, rename="kebab"):
    content_hash: str
    python_versions: str = "*"
    files: dict[str, list[_File]] = {}


class _PoetryLock(Struct):
    metadata: _Metadata
    package: list[_Package] = []
    extras: dict[str, list[str]] = {}


def read_poetry_lock(file: DependencyFile) -> DeclaredDependencies:
    """Return the packages of the main group, and of the selected extras and groups."""
    document = parse_lock_toml(file.text)
    # Poetry 1.0 wrote no format version.
    check_format_version(get_table(document, "metadata").get("lock-version", 1), _NEWEST_FORMAT)
    lock = convert_lock(document, _PoetryLock)
    check_package_count(len(lock.package))
    # Before format 2.0, the files were listed apart from their packages.
    files_by_name = {canonicalize_name(name): files for name, files in lock.metadata.files.items()}
    for entry in lock.package:
        entry.files = entry.files or files_by_name.get(canonicalize_name(entry.name), [])

    groups = {group for entry in lock.package for group in entry.groups or [entry.category]}
    selected = {_MAIN} | select_names(file, [*lock.extras, *groups])
    if all(entry.groups is not None for entry in lock.package):
        packages = _select_by_groups(lock, selected, file)
    else:
        packages = _select_by_dependencies(lock, selected, file)
    requires_python = to_python_specifier(lock.metadata.python_versions, file.matrix)
    return DeclaredDependencies(locked_packages=packages, requires_python=requires_python)


def _select_by_groups(
    lock: _PoetryLock, selected: set[str], file: DependencyFile
) -> list[LockedPackage]:
    packages = []
    for entry in lock.package:
        groups = [group for group in entry.groups or () if canonicalize_name(group) in selected]
        if not groups:
            continue
        marker = entry.markers
        if isinstance(marker, dict):
            # A group that has no marker here needs the package everywhere.
            markers = [marker.get(group) for group in groups]
            marker = " or ".join(f"({each})" for each in markers) if all(markers) else None
        marker = apply_selection(marker, selected, file.matrix)
        packages.append(_to_locked_package(entry, file)._replace(marker=marker))
    return packages


def _select_by_dependencies(
    lock: _PoetryLock, selected: set[str], file: DependencyFile
) -> list[LockedPackage]:
    entries = lock.package
    if file.manifest is None:
        in_extras: set[str] = set()
        for extra, names in lock.extras.items():
            if canonicalize_name(extra) in selected:
                in_extras.update(map(canonicalize_name, names))
        entries = [
            entry
            for entry in entries
            if entry.category in selected
            and (not entry.optional or canonicalize_name(entry.name) in in_extras)
        ]
    nodes = [PackageNode(_to_locked_package(e, file), _read_requirements(e)) for e in entries]
    roots = file.manifest.requirements if file.manifest else None
    return select_needed_packages(nodes, roots, file.matrix)


def _read_requirements(entry: _Package) -> dict[str, list[Requirement]]:
    """Return a package's requirements for each extra, and its own under the key ``""``."""
    extras_by_package: dict[str, list[str]] = {}
    for extra, lines in entry.extras.items():
        for line in lines:
            name = canonicalize_name(re.split(r"[^\w.-]", line)[0])
            extras_by_package.setdefault(name, []).append(canonicalize_name(extra))

    requirements: dict[str, list[Requirement]] = {}
    for dependency in _list_dependencies(entry):
        try:
            requirement = dependency.to_requirement(DeclaredDependencies())
        except BadInputError:
            # Old packages have ranges such as ">dev". The range only chooses among locked versions.
            any_version = dependency._replace(fields=dependency.fields | {"version": "*"})
            requirement = any_version.to_requirement(DeclaredDependencies())
        is_optional = dependency.fields.get("optional")
        for extra in extras_by_package.get(dependency.name, []) if is_optional else [""]:
            requirements.setdefault(extra, []).append(requirement)
    return requirements


def _list_dependencies(entry: _Package) -> list[PoetryDependency]:
    dependencies = []
    for name, value in entry.dependencies.items():
        for constraint in value if isinstance(value, list) else [value]:
            fields = constraint if isinstance(constraint, dict) else {"version": constraint}
            dependencies.append(PoetryDependency(canonicalize_name(name), MAIN_GROUP, fields))
    return dependencies


def _to_locked_package(entry: _Package, file: DependencyFile) -> LockedPackage:
    source = entry.source
    url = index_url = None
    if source and source.type == "git":
        commit = source.resolved_reference or source.reference
        url = format_git_url(source.url, commit, source.subdirectory)
    elif source and source.type == "url":
        url = with_subdirectory(source.url, source.subdirectory)
    elif source and source.type in ("directory", "file"):
        url = format_path_url(file.path, source.url, editable=entry.develop)
        url = with_subdirectory(url, source.subdirectory)
    elif source:
        index_url = source.url
    name = parse_package_name(entry.name)
    required = [each.name for each in _list_dependencies(entry) if not each.fields.get("optional")]
    return LockedPackage(
        name,
        entry.version,
        hashes=parse_sha256_hashes(name, (each.hash for each in entry.files)),
        file_names=tuple(each.file for each in entry.files),
        url=url,
        index_url=index_url,
        dependencies=tuple(required),
    )
