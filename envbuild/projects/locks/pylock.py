"""Read ``pylock.toml``, the standard lock format (PEP 751)."""

from packaging.pylock import Package, Pylock, PylockValidationError

from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import broken_lock_error, parse_lock_toml
from envbuild.projects.file_format import DependencyFile
from envbuild.projects.locks.lock_values import (
    apply_selection,
    check_format_version,
    check_package_count,
    format_git_url,
    format_path_url,
    parse_sha256_hashes,
    select_names,
    with_subdirectory,
)
from envbuild.projects.locks.locked_package import LockedPackage
from envbuild.projects.pyproject.table_values import get_tables
from envbuild.util.errors import BadInputError

_NEWEST_FORMAT = 1


def read_pylock(file: DependencyFile) -> DeclaredDependencies:
    """Return the packages of the default groups, and of the selected extras and groups."""
    document = parse_lock_toml(file.text)
    check_format_version(document.get("lock-version"), _NEWEST_FORMAT)
    check_package_count(len(get_tables(document, "packages")))
    try:
        lock = Pylock.from_dict(document)
    except (PylockValidationError, RecursionError) as error:
        raise broken_lock_error(f"It is incomplete or damaged: {str(error)[:300]}.") from error

    default_groups = set(lock.default_groups or ())
    known = [*(lock.extras or ()), *(lock.dependency_groups or ()), *default_groups]
    selected = default_groups | select_names(file, known)
    declared = DeclaredDependencies(requires_python=str(lock.requires_python or ""))
    # Pylock.select is not used, because it refuses a lock that was made for another platform.
    for entry in lock.packages:
        marker = apply_selection(str(entry.marker or ""), selected, file.matrix)
        declared.locked_packages.append(_to_locked_package(entry, marker, file))
    return declared


def _to_locked_package(entry: Package, marker: str | None, file: DependencyFile) -> LockedPackage:
    files = [*(entry.wheels or ()), *([entry.sdist] if entry.sdist else ())]
    hash_tables = [each.hashes for each in ([entry.archive] if entry.archive else files)]
    hashes = [f"sha256:{table['sha256']}" if "sha256" in table else None for table in hash_tables]
    index_url = entry.index
    if not index_url and files and files[0].path:
        index_url = format_path_url(file.path, f"{files[0].path}/..")
    return LockedPackage(
        entry.name,
        str(entry.version) if entry.version else None,
        marker,
        hashes=parse_sha256_hashes(entry.name, hashes),
        file_names=tuple(each.filename for each in files),
        url=_find_direct_url(entry, file),
        index_url=index_url,
    )


def _find_direct_url(entry: Package, file: DependencyFile) -> str | None:
    """Return the URL of a package that comes from a repository, a folder or an archive."""
    if entry.vcs:
        if entry.vcs.type != "git":
            raise BadInputError(f"{entry.name} comes from {entry.vcs.type}, and only git is read.")
        repository = entry.vcs.url or format_path_url(file.path, entry.vcs.path or "")
        return format_git_url(repository, entry.vcs.commit_id, entry.vcs.subdirectory)
    if entry.directory:
        path = f"{entry.directory.path}/{entry.directory.subdirectory or ''}"
        return format_path_url(file.path, path, editable=bool(entry.directory.editable))
    if entry.archive:
        url = entry.archive.url or format_path_url(file.path, entry.archive.path or "")
        return with_subdirectory(url, entry.archive.subdirectory)
    return None
