"""Replace the sdists that only download a wheel from NVIDIA's own index by that wheel.

TensorRT's libraries, for one, are too large for the default index. It has an sdist in their place,
whose build backend fetches the real wheel. A lock of that sdist would pin none of the code.
"""

import tomllib
from contextlib import suppress
from urllib.parse import urlsplit

from envbuild.indexes.http import find_cached_download
from envbuild.locking.sdists.source_package import SourcePackage
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ChosenFile
from envbuild.locking.stack_search.search_state import SolvedWheels
from envbuild.matrix.versions import parse_version
from envbuild.projects.metadata.requirement_lists import parse_requirements
from envbuild.projects.metadata.source_files import read_archive_files
from envbuild.util.errors import BadInputError, UnavailableError

_STUB_BACKENDS = {"wheel-stub", "nvidia-stub"}
_VENDOR_DOMAIN = ".nvidia.com"


def is_vendor_url(url: str | None) -> bool:
    """Return whether a URL is on one of NVIDIA's own servers."""
    parts = urlsplit(url or "")
    return parts.scheme == "https" and (parts.hostname or "").endswith(_VENDOR_DOMAIN)


def replace_vendor_stubs(solved: SolvedWheels, resolver: DependencyResolver) -> SolvedWheels:
    """Return the solution with the real wheel in place of each such sdist.

    The sdist has the wheel's metadata, so the other packages stay as they are.
    """
    choice = solved.choice
    _, sources = resolver.split_off_stubs(choice.files)
    wheels = {}
    for name, source in sources.items():
        tools = {tool.name for tool in parse_requirements(source.description.build_requirements)}
        if source.origin == "index" and tools & _STUB_BACKENDS:
            wheels[name] = _find_real_wheel(name, source, choice.python, resolver)
    if not wheels:
        return solved
    note = f"These come from NVIDIA's own index, since others have only stubs: {', '.join(wheels)}."
    choice = choice._replace(files=choice.files | wheels, notes=[*choice.notes, note])
    return solved._replace(choice=choice, vendor_urls={n: w.url for n, w in wheels.items()})


def _find_real_wheel(
    name: str, source: SourcePackage, python: str, resolver: DependencyResolver
) -> ChosenFile:
    is_stub = f"{name} {source.version} on the index is only a stub that downloads the real wheel"
    index_url = _read_index_url(source)
    if not (index_url and is_vendor_url(index_url)):
        raise BadInputError(
            f"{is_stub} from {index_url or 'another index'}.",
            "If you trust that index, add it with --extra-index-url.",
        )
    if resolver.sources.mirrors_only:
        raise UnavailableError(
            f"{is_stub} from NVIDIA's own index, which --mirrors-only leaves out.",
            f"Name a mirror of {index_url} with --extra-index-url.",
        )
    catalog = resolver.catalog
    wheels = [
        file
        for file in resolver.index.files_on_index(index_url, name)
        if file.version == parse_version(source.version) and catalog.is_wheel_for(file, python)
    ]
    if not wheels:
        raise BadInputError(
            f"{is_stub} from NVIDIA's own index, which has none for Python {python}.",
            "Choose another release, or another Python with --python.",
        )
    return ChosenFile.from_index_file(max(wheels, key=lambda w: catalog.wheel_rank(w, python)))


def _read_index_url(source: SourcePackage) -> str | None:
    path = find_cached_download(source.file, source.sha256)
    text = read_archive_files(path).get("pyproject.toml", "") if path else ""
    with suppress(tomllib.TOMLDecodeError, KeyError, TypeError):
        return str(tomllib.loads(text)["tool"]["wheel_stub"]["index_url"])
    return None
