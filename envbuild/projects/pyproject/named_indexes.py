"""The package indexes that a ``pyproject.toml`` names for uv, Poetry or PDM."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from envbuild.compatibility.requested_frameworks import owner
from envbuild.matrix.tables import GLOBAL, Matrix
from envbuild.model.request import without_secrets
from envbuild.projects.pyproject.table_values import table, tables, texts
from envbuild.util.errors import BadInputError, did_you_mean, quoted

Priority = Literal["default", "first", "extra", "explicit"]
_POETRY_PRIORITIES = ("default", "primary", "secondary", "supplemental", "explicit")


class ProjectIndex(NamedTuple):
    url: str
    """A URL or an absolute path."""
    priority: Priority
    """``default`` replaces the default index, ``first`` is searched before it, ``extra`` together
    with it, and ``explicit`` only for the packages that name it."""
    name: str = ""
    is_flat: bool = False
    """Whether it is one page or folder of files, as for ``--find-links``."""
    package: str | None = None
    """The package that must come from this index and from no other."""


def read_project_indexes(document: dict[str, Any], folder: PurePath) -> list[ProjectIndex]:
    """Return the indexes of the ``pyproject.toml`` in ``folder``, in the order of its tables."""
    tools = table(document, "tool")
    indexes = [
        *_uv_indexes(table(tools, "uv")),
        *_poetry_indexes(table(tools, "poetry")),
        *_pdm_indexes(table(tools, "pdm")),
    ]
    return [
        index if ":" in index.url else index._replace(url=str(folder / index.url))
        for index in indexes
    ]


def refuse_non_nvidia_indexes(index_urls: Iterable[str]) -> None:
    """Refuse an index of builds for other GPUs, since the CUDA build would take their place."""
    for url in index_urls:
        if re.search(r"/(rocm[0-9.]*|xpu)(/|$)", url):
            raise BadInputError(
                f"{without_secrets(url)} has builds for AMD or Intel GPUs, and envbuild makes "
                "images for NVIDIA GPUs only.",
                "For a CUDA image, remove that index, or choose the project's extra for CUDA.",
            )


def is_vendor_page(url: str, matrix: Matrix = GLOBAL) -> bool:
    host, _, path = without_secrets(url).lower().partition("://")[2].partition("/")
    places = (place.split("/", 1) for row in matrix.pages for place in row.places.split())
    return any(fnmatchcase(host, hosts) and fnmatchcase(path, paths) for hosts, paths in places)


def has_framework_builds(url: str) -> bool:
    """Whether an index is a vendor's own, or a mirror with the layout of PyTorch's."""
    return is_vendor_page(url) or bool(re.search(r"/(cu[0-9]{2,3}|cpu)(/|$)", url))


def is_part_of_framework(package: str, matrix: Matrix = GLOBAL) -> bool:
    """Whether envbuild chooses the package's build, and so its index, to fit the target."""
    libraries = (row.packages.split() for row in matrix.followers if row.action == "drop")
    is_library = any(fnmatchcase(package, pattern) for row in libraries for pattern in row)
    return is_library or owner(package) is not None


def _uv_indexes(uv: dict[str, Any]) -> Iterator[ProjectIndex]:
    is_best_match = texts(uv, "index-strategy") == ["unsafe-best-match"]
    additional: Priority = "extra" if is_best_match else "first"
    for entry in tables(uv, "index"):
        is_flat = entry.get("format") == "flat"
        priority = additional
        if entry.get("explicit"):
            priority = "explicit"
        elif entry.get("default") and not is_flat:
            priority = "default"
        yield ProjectIndex(_url_of(entry), priority, str(entry.get("name", "")), is_flat)
    yield from (ProjectIndex(url, "default") for url in texts(uv, "index-url"))
    yield from (ProjectIndex(url, additional) for url in texts(uv, "extra-index-url"))
    yield from (ProjectIndex(url, "extra", is_flat=True) for url in texts(uv, "find-links"))


def _poetry_indexes(poetry: dict[str, Any]) -> Iterator[ProjectIndex]:
    entries = tables(poetry, "source")
    # Poetry knows the default index by its name alone.
    own = [entry for entry in entries if "url" in entry or not is_default_name(entry.get("name"))]
    keeps_default = len(own) < len(entries)
    primaries = [entry for entry in own if _is_primary(entry)]
    for entry in own:
        stated = str(entry.get("priority", "")).lower()
        if stated and stated not in _POETRY_PRIORITIES:
            message = f"{quoted(stated)} is not the priority of a source."
            raise BadInputError(message, did_you_mean(stated, _POETRY_PRIORITIES))
        priority: Priority = "first"
        if stated == "explicit":
            priority = "explicit"
        elif stated in ("supplemental", "secondary") or entry.get("secondary"):
            priority = "extra"
        elif primaries and entry is primaries[-1] and not keeps_default:
            # The default index is searched last, and Poetry searches these in order.
            priority = "default"
        yield ProjectIndex(_url_of(entry), priority, str(entry.get("name", "")))


def _is_primary(source: dict[str, Any]) -> bool:
    stated = str(source.get("priority", "")).lower()
    return stated in ("primary", "default") or bool(source.get("default"))


def _pdm_indexes(pdm: dict[str, Any]) -> Iterator[ProjectIndex]:
    for entry in tables(pdm, "source"):
        name, is_flat = str(entry.get("name", "")), entry.get("type") == "find_links"
        priority: Priority = "default" if is_default_name(name) else "extra"
        index = ProjectIndex(_url_of(entry), priority, name, is_flat)
        yield index
        for pattern in texts(entry, "include_packages"):
            yield index._replace(priority="explicit", package=pattern)


def is_default_name(name: object) -> bool:
    return str(name).lower() == "pypi"


def _url_of(entry: dict[str, Any]) -> str:
    url = entry.get("url")
    if not isinstance(url, str) or not url:
        raise BadInputError(f"The index {quoted(str(entry.get('name', '')))} has no url.")
    return url


check_hardware = refuse_non_nvidia_indexes  # ALIAS
