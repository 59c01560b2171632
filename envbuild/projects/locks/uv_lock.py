"""Read ``uv.lock``.

``uv export`` says which packages the selected extras and groups need, and under which markers. It
runs offline on a copy of the lock, beside an empty project of the same name. So it can neither
change the lock nor build the project.
"""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from msgspec import Struct
from packaging.utils import canonicalize_name

from envbuild.compatibility.other_hardware import NEVER_MARKER
from envbuild.indexes import urls
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import broken_lock_error, parse_lock_toml, strip_markdown_fence
from envbuild.projects.file_format import DependencyFile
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
from envbuild.util.errors import BadInputError
from envbuild.util.process import run_captured
from envbuild.util.scratch_folders import scratch_folder

_NEWEST_FORMAT = 1
_EXPORT_SECONDS = 60


class _Source(Struct):
    registry: str | None = None
    git: str | None = None
    url: str | None = None
    subdirectory: str | None = None
    path: str | None = None
    directory: str | None = None
    editable: str | None = None
    virtual: str | None = None

    @property
    def local_path(self) -> str | None:
        return self.editable or self.virtual or self.directory or self.path


class _File(Struct):
    url: str | None = None
    path: str | None = None
    filename: str | None = None
    hash: str | None = None


class _Named(Struct):
    name: str


class _Package(Struct, rename="kebab"):
    name: str
    source: _Source
    version: str | None = None
    dependencies: list[_Named] = []
    optional_dependencies: dict[str, Any] = {}
    dev_dependencies: dict[str, Any] = {}
    sdist: _File | None = None
    wheels: list[_File] = []

    @property
    def files(self) -> list[_File]:
        return [*self.wheels, self.sdist] if self.sdist else self.wheels


class _Manifest(Struct, rename="kebab"):
    overrides: list[dict[str, Any]] = []
    excludes: list[Any] = []
    dependency_groups: dict[str, Any] = {}


class _UvLock(Struct, rename="kebab"):
    requires_python: str
    package: list[_Package] = []
    manifest: _Manifest | None = None


def read_uv_lock(file: DependencyFile) -> DeclaredDependencies:
    """Return the packages that ``uv sync --frozen --no-dev`` would install, but for the project."""
    document = parse_lock_toml(file.text)
    check_format_version(document.get("version"), _NEWEST_FORMAT)
    lock = convert_lock(document, _UvLock)
    check_package_count(len(lock.package))
    manifest = lock.manifest or _Manifest()
    project = _find_project(lock, file)
    exported = _export_requirements(
        file.text, project, _list_selection_flags(project, manifest, file)
    )

    declared = DeclaredDependencies(requires_python=lock.requires_python)
    entries = list(_match_entries(exported, lock))
    required = {dependency.name for entry, _ in entries for dependency in entry.dependencies}
    for entry, marker in entries:
        if entry is not project or entry.name in required:
            declared.locked_packages.append(_to_locked_package(entry, marker, file))
    if file.manifest is None:
        declared.overrides += [str(each["name"]) for each in manifest.overrides if "name" in each]
        excluded = [name for name in manifest.excludes if isinstance(name, str)]
        declared.overrides += [f"{name}; {NEVER_MARKER}" for name in excluded]
    return declared


def _find_project(lock: _UvLock, file: DependencyFile) -> _Package | None:
    """Return the workspace member that is being read, or None for a root that is no project."""
    folder = file.manifest.path.parent if file.manifest else file.path.parent
    relative = os.path.relpath(folder, file.path.parent)
    for entry in lock.package:
        path = entry.source.editable or entry.source.virtual
        if path and os.path.normpath(path) == relative:
            return entry
    if relative != ".":
        raise BadInputError(f"It has no workspace member in {relative}.", "Run `uv lock`.")
    if not (lock.package or lock.manifest):
        raise broken_lock_error("It is incomplete or damaged: it has no packages.")
    return None


def _list_selection_flags(
    project: _Package | None, manifest: _Manifest, file: DependencyFile
) -> list[str]:
    flags = [] if project else ["--all-packages"]
    extras = project.optional_dependencies if project else {}
    groups = project.dev_dependencies if project else manifest.dependency_groups
    for name in sorted(select_names(file, [*extras, *groups])):
        if name in extras:
            flags.append(f"--extra={name}")
        if name in groups:
            flags.append(f"--group={name}")
    return flags


def _export_requirements(lock_text: str, project: _Package | None, flags: list[str]) -> str:
    # Imported here, because it loads the HTTP client.
    from envbuild.indexes.python_index import find_uv

    pyproject = "[tool.uv.workspace]\n"
    if project:
        pyproject += f'[project]\nname = "{parse_package_name(project.name)}"\nversion = "0"\n'
    with scratch_folder() as folder:
        (folder / "pyproject.toml").write_text(pyproject, "utf-8")
        (folder / "uv.lock").write_text(strip_markdown_fence(lock_text), "utf-8")
        command = [
            *(find_uv(), "export", "--frozen", "--offline", "--no-config", "--no-cache"),
            *("--no-python-downloads", "--color=never"),
            *("--format=requirements.txt", "--no-header", "--no-annotate", "--no-default-groups"),
            *flags,
        ]
        result = run_captured(command, {}, timeout=_EXPORT_SECONDS, cwd=folder)
    if result.returncode == 0:
        return result.stdout
    report = result.stderr[max(result.stderr.find("error:"), 0) :].replace(f"{folder}/", "")
    causes = [" ".join(part.split()) for part in re.split(r"error:|cause:", report)]
    reason = ": ".join(filter(None, causes))[:500].rstrip(".")
    if "conflicts" in reason:
        raise BadInputError(f"{reason}.", "Select only one of them.")
    raise broken_lock_error(f"uv cannot read it: {urls.without_credentials(reason)}.")


def _match_entries(exported: str, lock: _UvLock) -> Iterator[tuple[_Package, str | None]]:
    """Yield the lock's entry and the marker for each requirement that ``uv export`` printed."""
    by_name: dict[str, list[_Package]] = {}
    by_path: dict[str, _Package] = {}
    for entry in lock.package:
        by_name.setdefault(canonicalize_name(entry.name), []).append(entry)
        if entry.source.local_path:
            by_path[os.path.normpath(entry.source.local_path)] = entry

    for line in exported.replace("\\\n", "").splitlines():
        requirement, *hashes = (part.strip() for part in line.split("--hash="))
        if not requirement or requirement.startswith("#"):
            continue
        requirement, _, marker = requirement.partition(" ; ")
        named = re.fullmatch(r"([\w.-]+)(?:==| @ )(.+)", requirement)
        if named:
            entry = _choose_entry(by_name[named[1]], named[2], hashes)
        else:
            location = requirement.removeprefix("-e ")
            entry = by_path[os.path.normpath(urls.local_path(location) or location)]
        yield entry, marker or None


def _choose_entry(entries: list[_Package], version_or_url: str, hashes: list[str]) -> _Package:
    """Return the entry that uv means. A lock can have one version from several indexes."""

    def likeness(entry: _Package) -> tuple[bool, bool]:
        source = entry.source
        if source.registry:
            is_same = entry.version == version_or_url
        elif source.git:
            is_same = urlsplit(source.git).fragment in version_or_url
        else:
            is_same = version_or_url.partition("#")[0] == source.url
        return is_same, {file.hash for file in entry.files if file.hash} == set(hashes)

    return max(entries, key=likeness)


def _to_locked_package(entry: _Package, marker: str | None, file: DependencyFile) -> LockedPackage:
    source = entry.source
    url = index_url = None
    if source.registry:
        is_url = "://" in source.registry
        index_url = source.registry if is_url else format_path_url(file.path, source.registry)
    elif source.git:
        parts = urlsplit(source.git)
        subdirectory = dict(parse_qsl(parts.query)).get("subdirectory")
        url = format_git_url(re.split(r"[?#]", source.git)[0], parts.fragment, subdirectory)
    elif source.url:
        url = with_subdirectory(source.url, source.subdirectory)
    elif source.local_path:
        url = format_path_url(file.path, source.local_path, editable=bool(source.editable))
    name = parse_package_name(entry.name)
    locations = [each.filename or each.url or each.path or "" for each in entry.files]
    return LockedPackage(
        name,
        entry.version,
        marker,
        hashes=parse_sha256_hashes(name, (each.hash for each in entry.files)),
        file_names=tuple(urls.file_name(location) for location in locations),
        url=url,
        index_url=index_url,
        dependencies=tuple(canonicalize_name(each.name) for each in entry.dependencies),
    )
