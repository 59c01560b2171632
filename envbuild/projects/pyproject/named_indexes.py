"""Read the package indexes that a ``pyproject.toml`` defines for uv, Poetry or PDM."""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from envbuild.compatibility.requested_frameworks import find_owning_framework
from envbuild.matrix.schema import matches_patterns
from envbuild.matrix.tables import Matrix
from envbuild.projects.pyproject.table_values import get_table, get_tables, get_texts
from envbuild.util.errors import BadInputError, did_you_mean, quoted
from envbuild.util.secret_files import strip_url_secrets

if TYPE_CHECKING:
    from envbuild.projects.declared_dependencies import DeclaredDependencies

IndexPriority = Literal["default", "first", "extra", "explicit", "locked"]
_POETRY_PRIORITIES = ("default", "primary", "secondary", "supplemental", "explicit")


class ProjectIndex(NamedTuple):
    """A package index that a project defines."""

    url: str
    """A URL or an absolute path."""
    priority: IndexPriority
    """How the index is searched.

    ``default`` replaces the default index. ``first`` is searched before the default index, and
    ``extra`` together with it. ``explicit`` is searched only for the packages that name it.
    ``locked`` is the index that a lock records for ``package``, which the project may not define.
    """
    name: str = ""
    is_flat: bool = False
    """Whether it is a single page or folder of files, as for ``--find-links``."""
    package: str | None = None
    """If set, this entry is for one package, which must come from this index and no other."""


def read_project_indexes(document: dict[str, Any], folder: PurePath) -> list[ProjectIndex]:
    """Return the indexes of the ``pyproject.toml`` in ``folder``: uv's, Poetry's, then PDM's."""
    tools = get_table(document, "tool")
    indexes = [
        *_read_uv_indexes(get_table(tools, "uv")),
        *_read_poetry_indexes(get_table(tools, "poetry")),
        *_read_pdm_indexes(get_table(tools, "pdm")),
    ]
    for position, index in enumerate(indexes):
        if ":" not in index.url:
            indexes[position] = index._replace(url=str(folder / index.url))
    return indexes


def pin_to_named_index(
    package: str,
    index_name: str,
    indexes: Sequence[ProjectIndex],
    declared: "DeclaredDependencies",
    matrix: Matrix,
) -> None:
    """Record in ``declared`` that a package must come from one of ``indexes``, given its name.

    A framework is not pinned to a vendor's index, because envbuild chooses its build for the
    target.
    """
    matching = [index for index in indexes if index.name.lower() == index_name.lower()]
    index = matching[0] if matching else None
    if index:
        refuse_non_nvidia_indexes([index.url])
    elif is_default_index_name(index_name):
        return
    # A private index may have the user's own build of a framework, and that one is kept.
    may_be_replaced = index is None or has_framework_builds(index.url, matrix)
    if may_be_replaced and is_part_of_framework(package, matrix):
        heading = "The target or --cuda, and not the index named for them, chooses the build of"
        declared.note_change(heading, package)
    elif index is None:
        raise BadInputError(
            f"{package} must come from the index {quoted(index_name)}, which is not defined.",
            "Give its name and url under [[tool.uv.index]], [[tool.poetry.source]] or a Pipfile's "
            "[[source]].",
        )
    else:
        declared.indexes.append(index._replace(priority="explicit", package=package))


def refuse_non_nvidia_indexes(index_urls: Iterable[str]) -> None:
    """Raise if an index has ROCm or XPU builds, since envbuild would silently use CUDA instead."""
    for url in index_urls:
        if re.search(r"/(rocm[0-9.]*|xpu)(/|$)", url):
            raise BadInputError(
                f"{strip_url_secrets(url)} has builds for AMD or Intel GPUs, and envbuild makes "
                "images for NVIDIA GPUs only.",
                "For a CUDA image, remove that index, or choose the project's extra for CUDA.",
            )


def is_vendor_page(url: str, matrix: Matrix) -> bool:
    """Return whether a URL is an index or a download page that a framework's makers run.

    An example is PyTorch's index. ``matrices/pages.csv`` lists these URLs.
    """
    address = strip_url_secrets(url).lower().partition("://")[2]
    host, _, path = address.partition("/")
    for row in matrix.pages:
        for pattern in row.places.split():
            host_pattern, path_pattern = pattern.split("/", 1)
            if fnmatchcase(host, host_pattern) and fnmatchcase(path, path_pattern):
                return True
    return False


def has_framework_builds(url: str, matrix: Matrix) -> bool:
    """Return whether a URL is a framework vendor's index, or a mirror such as ``.../cu126``."""
    return is_vendor_page(url, matrix) or bool(re.search(r"/(cu[0-9]{2,3}|cpu)(/|$)", url))


def is_part_of_framework(package: str, matrix: Matrix) -> bool:
    """Return whether a package is a framework, a companion, or a dependency that a framework pins.

    Examples are torch, torchvision and Triton. envbuild chooses the build and the index of such a
    package to fit the target.
    """
    for row in matrix.followers:
        if row.action == "drop" and matches_patterns(package, row.packages):
            return True
    return find_owning_framework(package, matrix) is not None


def is_default_index_name(name: object) -> bool:
    """Return whether a name is ``pypi``, which Poetry and PDM reserve for the default index."""
    return str(name).lower() == "pypi"


def _read_uv_indexes(uv: dict[str, Any]) -> Iterator[ProjectIndex]:
    is_best_match = get_texts(uv, "index-strategy") == ["unsafe-best-match"]
    usual_priority: IndexPriority = "extra" if is_best_match else "first"
    for entry in get_tables(uv, "index"):
        is_flat = entry.get("format") == "flat"
        priority = usual_priority
        if entry.get("explicit"):
            priority = "explicit"
        elif entry.get("default") and not is_flat:
            priority = "default"
        yield ProjectIndex(_get_url(entry), priority, str(entry.get("name", "")), is_flat)
    for url in get_texts(uv, "index-url"):
        yield ProjectIndex(url, "default")
    for url in get_texts(uv, "extra-index-url"):
        yield ProjectIndex(url, usual_priority)
    for url in get_texts(uv, "find-links"):
        yield ProjectIndex(url, "extra", is_flat=True)


def _read_poetry_indexes(poetry: dict[str, Any]) -> Iterator[ProjectIndex]:
    entries = []
    keeps_default_index = False
    for entry in get_tables(poetry, "source"):
        # Poetry refers to the default index by its name alone.
        if "url" not in entry and is_default_index_name(entry.get("name")):
            keeps_default_index = True
        else:
            entries.append(entry)
    primaries = [entry for entry in entries if _is_poetry_primary(entry)]
    for entry in entries:
        written = str(entry.get("priority", "")).lower()
        if written and written not in _POETRY_PRIORITIES:
            message = f"{quoted(written)} is not the priority of a Poetry source."
            raise BadInputError(message, did_you_mean(written, _POETRY_PRIORITIES))
        priority: IndexPriority = "first"
        if written == "explicit":
            priority = "explicit"
        elif written in ("supplemental", "secondary") or entry.get("secondary"):
            priority = "extra"
        elif primaries and entry is primaries[-1] and not keeps_default_index:
            # In Poetry, primary sources replace the default index, and are searched in order.
            # envbuild searches its default index last, so the last primary source takes that role.
            priority = "default"
        yield ProjectIndex(_get_url(entry), priority, str(entry.get("name", "")))


def _is_poetry_primary(entry: dict[str, Any]) -> bool:
    written = str(entry.get("priority", "")).lower()
    return written in ("primary", "default") or bool(entry.get("default"))


def _read_pdm_indexes(pdm: dict[str, Any]) -> Iterator[ProjectIndex]:
    for entry in get_tables(pdm, "source"):
        name = str(entry.get("name", ""))
        is_flat = entry.get("type") == "find_links"
        priority: IndexPriority = "default" if is_default_index_name(name) else "extra"
        index = ProjectIndex(_get_url(entry), priority, name, is_flat)
        yield index
        for pattern in get_texts(entry, "include_packages"):
            yield index._replace(priority="explicit", package=pattern)


def _get_url(entry: dict[str, Any]) -> str:
    url = entry.get("url")
    if not isinstance(url, str) or not url:
        raise BadInputError(f"The index {quoted(str(entry.get('name', '')))} has no url.")
    return url
