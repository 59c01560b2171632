"""Writing a context to disk, with the files that must travel in it."""

import filecmp
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from envbuild.image.render_context import Context
from envbuild.image.source_download import own_source
from envbuild.indexes import local_folders
from envbuild.indexes.http import cached
from envbuild.indexes.python_index import Index
from envbuild.indexes.settings import Sources
from envbuild.model.lock import FILE_NAME, Lock, Wheel
from envbuild.util import home, output_files
from envbuild.util.errors import UnavailableError

_SUBFOLDERS = ("installers", "builders", "layers", "workloads")
_IN_EVERY_CONTEXT = (
    "Dockerfile",
    "installers/conda.txt",
    "layers/python/conda.txt",
    "workloads/__main__.py",
)


def local_files(context: Context, sources: Sources) -> dict[str, Path]:
    """The locked files that the build does not download, by their place in the context."""
    lock = context.lock
    index = Index(sources)
    found = {
        place: local_folders.find_wheel(
            sources, file.name, file.file, file.sha256, lock.vendor_variant
        )
        or _downloaded(file, index)
        for place, file in lock.places.items()
        if file.recipe or not file.url
    }
    for place, package in lock.conda_places.items():
        found[place] = local_folders.find_conda_package(sources, package.subdir, package.file)
    return {place: path for place, path in found.items() if path} | installers(context, sources)


def installers(context: Context, sources: Sources) -> dict[str, Path]:
    """The installers' own files that a local source has, by their place in the context."""
    found = {}
    pins = context.files["installers/requirements.txt"].decode()
    for name, sha256, file in re.findall(r"^(\S+)==\S+ --hash=sha256:(\w+) +# (\S+)", pins, re.M):
        found[f"installers/local/{file}"] = local_folders.find_wheel(sources, name, file, sha256)
    for subdir, file in re.findall(
        r"  (\S+)/(\S+)", context.files["installers/conda.txt"].decode()
    ):
        found[f"installers/local/{file}"] = local_folders.find_conda_package(sources, subdir, file)
    return {place: path for place, path in found.items() if path}


def _downloaded(file: Wheel, index: Index) -> Path | None:
    """A file that the build could not fetch for itself."""
    named = [url for url in index.sources.wheel_urls if f"/{file.file}?" in unquote(url)]
    if not named and file.layer not in ("pip", "source", "built"):
        return None
    if kept := cached(file.file, file.sha256):
        return kept
    if file.recipe and file.recipe.origin != "index":
        return own_source(file, index.web)
    for url in named or [f.url for f in index.files(file.name) if f.name == file.file]:
        return index.web.download(url, file.file, file.sha256)
    raise UnavailableError(
        f"The package sources lack {file.file}, which the lock names.",
        "Name its source (--find-links, --index-url), or lock afresh with --upgrade.",
    )


def write_context(
    context: Context, folder: Path, sources: Sources | None = None, *, force: bool = False
) -> list[str]:
    """Write the context into a folder, and return the names of its files.

    Only files that envbuild wrote there and nobody has edited since are replaced or removed.
    Anything else in the way raises BadInputError and changes nothing, unless ``force`` is set.
    """
    check_folder(folder, context.lock, force=force)
    copies = local_files(context, sources or Sources.discover())
    files: dict[str, output_files.Content] = {**context.files, **copies}
    subfolders = {name.partition("/")[0] for name in files if "/" in name}
    output_files.OutputFolder(folder, force, subfolders.union(_SUBFOLDERS)).write(files)
    return sorted([*files, output_files.MANIFEST])


def write_files(context: Context, copies: Mapping[str, Path], folder: Path) -> None:
    """Write a context's own files, and those that travel in it, into a scratch folder."""
    folder.mkdir(exist_ok=True)
    output_files.write_files({**context.files, **copies}, folder)


def check_folder(folder: Path, lock: Lock | None = None, *, force: bool = False) -> None:
    """Refuse, before the slow work, a folder where a context would replace a file of the user's.

    ``lock`` is the lock that will be rendered, if that is known yet.
    """
    expected = lock.dumps() if lock else _stored_copy(folder / FILE_NAME)
    output = output_files.OutputFolder(folder, force, _SUBFOLDERS)
    output.check({**dict.fromkeys(_IN_EVERY_CONTEXT), FILE_NAME: expected})


def _stored_copy(path: Path) -> Path | None:
    """The remembered lock that this file is a copy of. Locking may well give that one again."""
    with suppress(OSError):
        for stored in home.data_dir("locks").glob("*.lock"):
            if filecmp.cmp(path, stored, shallow=False):
                return stored
    return None
