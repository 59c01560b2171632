"""Read ``Pipfile.lock``."""

from typing import Any

from msgspec import Struct

from envbuild.model.requirement import parse_requirement
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import broken_lock_error, parse_lock_json
from envbuild.projects.file_format import DependencyFile
from envbuild.projects.locks.lock_values import (
    apply_selection,
    check_format_version,
    check_package_count,
    convert_lock,
    parse_package_name,
    parse_sha256_hashes,
)
from envbuild.projects.locks.locked_package import LockedPackage
from envbuild.projects.pipfile import (
    PipfileEntry,
    is_made_up_name,
    read_pipfile_indexes,
    read_pipfile_python,
    select_categories,
)
from envbuild.projects.pyproject.table_values import get_table, get_tables

_NEWEST_FORMAT = 6


class _Categories(Struct):
    categories: dict[str, dict[str, dict[str, Any]]]


def read_pipfile_lock(file: DependencyFile) -> DeclaredDependencies:
    """Return the default packages, and those of the selected categories."""
    document = parse_lock_json(file.text)
    meta = get_table(document, "_meta")
    check_format_version(meta.get("pipfile-spec"), _NEWEST_FORMAT)
    del document["_meta"]
    if "default" not in document:
        raise broken_lock_error('It is incomplete or damaged: it has no "default" packages.')
    categories = convert_lock({"categories": document}, _Categories).categories
    check_package_count(sum(map(len, categories.values())))

    declared = DeclaredDependencies(requires_python=read_pipfile_python(meta))
    indexes = read_pipfile_indexes(get_tables(meta, "sources"))
    if file.manifest is None:
        declared.indexes += indexes[:1]
    urls_by_index = {index.name: index.url for index in indexes}
    packages: dict[str, LockedPackage] = {}
    for category in select_categories(file, categories, main="default", development="develop"):
        for written_name, fields in categories[category].items():
            name = parse_package_name(written_name.partition("[")[0])
            entry = PipfileEntry.from_fields(name, fields)
            url = entry.find_url(file.path)
            if url and is_made_up_name(name):
                name = parse_requirement(url).name
            if not (url or entry.version.startswith("==")):
                raise broken_lock_error(f"It is incomplete or damaged: {name} has no version.")
            package = LockedPackage(
                name,
                entry.version.lstrip("=") if entry.version.startswith("==") else None,
                apply_selection(entry.markers, (), file.matrix),
                hashes=parse_sha256_hashes(name, entry.hashes),
                url=url,
                index_url=None if url else urls_by_index.get(entry.index or ""),
            )
            # As in Pipenv, the default category decides the version of a package in several.
            packages.setdefault(name, package)
    declared.locked_packages = list(packages.values())
    return declared
