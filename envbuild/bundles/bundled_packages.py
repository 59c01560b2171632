"""The locked files that a stranger could not download."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from envbuild.bundles.bundle import CONTEXT, MAX_WHEELS_SIZE
from envbuild.indexes import urls
from envbuild.indexes.local_folders import find_local_wheel
from envbuild.indexes.python_index import PackageIndexes
from envbuild.indexes.settings import Sources
from envbuild.model.lock import Lock, Wheel
from envbuild.util.errors import UnavailableError

_NAMED = 10


class Packages(NamedTuple):
    enclosed: dict[str, Path]
    """By member: each lies where the Dockerfile looks for it."""
    warnings: list[str]


def find_packages_to_bundle(lock: Lock, sources: Sources) -> Packages:
    """The user's own files go in. What a private index serves is not theirs alone to hand out."""
    named = Sources(wheel_urls=sources.wheel_urls)
    folders = Sources(find_links=() if sources.no_index else sources.find_links)
    # An index in a folder is a local copy of the main one.
    copies = tuple(filter(urls.local_path, sources.extra_index_urls))
    main = PackageIndexes(
        replace(sources, extra_index_urls=copies, find_links=(), first_index=False)
    )
    others = (*sources.extra_index_urls, *sources.find_links, *sources.wheel_urls)
    has_remote = not all(map(urls.local_path, others))

    def whereabouts(file: Wheel) -> Path | bool:
        """A file to enclose, or else whether anybody can get it."""
        if path := find_local_wheel(named, file.name, file.file, file.sha256):
            return path
        path = find_local_wheel(folders, file.name, file.file, file.sha256)
        if file.url or sources.no_index or not (path or has_remote) or _offers(main, file):
            return True
        return path or (lock.vendor_variant is not None and file.layer != "packages")

    files = lock.places
    with ThreadPoolExecutor(8) as pool:
        found = dict(zip(files, pool.map(whereabouts, files.values()), strict=True))
    enclosed, room, own = {}, MAX_WHEELS_SIZE, []
    missing = [files[place].name for place, path in found.items() if path is False]
    for place, path in sorted(found.items(), key=lambda pair: files[pair[0]].size):
        if isinstance(path, Path) and (room := room - path.stat().st_size) >= 0:
            enclosed[CONTEXT + place] = path
            own += [files[place].name] if _is_local(files[place]) else []
        elif isinstance(path, Path):
            missing.append(files[place].name)
    told = [f"The bundle holds the source code of {', '.join(own)}, unedited."] if own else []
    return Packages(enclosed, [*_warnings(lock, missing, sources), *told])


def _is_local(file: Wheel) -> bool:
    return file.recipe is not None and file.recipe.origin == "local"


def _offers(index: PackageIndexes, file: Wheel) -> bool:
    with suppress(UnavailableError):
        listed = index.files(file.name)
        return any(f.name == file.file and f.sha256 in (None, file.sha256) for f in listed)
    return False


def _warnings(lock: Lock, missing: list[str], sources: Sources) -> Iterator[str]:
    if missing:
        more = f" and {len(missing) - _NAMED} more" if len(missing) > _NAMED else ""
        yield (
            f"Neither in the bundle nor on the main index: {', '.join(missing[:_NAMED])}{more}. "
            "A replay needs --extra-index-url or --find-links."
        )
    if sources.no_index:
        yield "The packages came from a folder. A replay needs an index or folder that has them."
    if lock.base and not lock.has_vendors_base:
        yield f"A replay needs the base image {lock.base}."


packages_to_enclose = find_packages_to_bundle  # ALIAS
