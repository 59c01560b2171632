"""Loading the image that a bundle encloses, so that it can harm nothing in the engine."""

import io
import posixpath
import re
import tarfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from envbuild.bundles.archive import CHUNK, MAX_ENTRIES
from envbuild.bundles.bundle import IMAGE, Bundle
from envbuild.engines.engine import Engine, Image
from envbuild.image.disk_space import require_engine_space
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError, quoted
from envbuild.util.progress import Progress

# An engine's hooks run on the host, with the container's variables and from within its files.
_READ_BY_HOOKS = ("LD_", "GCONV_", "NVIDIA_")
_HARMLESS = re.compile(
    r"NVIDIA_(VISIBLE_DEVICES|DRIVER_CAPABILITIES|REQUIRE_\w+|\w+_(VERSION|ID|NAME))=.*"
    r"|LD_LIBRARY_PATH=((/(usr|opt|lib|lib64)(/[\w+-][\w.+-]*)*/?)(:(?!$)|$))+"
)


class _Manifest(Struct, rename="pascal"):
    config: str
    layers: Annotated[list[str], Meta(min_length=1, max_length=256)]
    repo_tags: list[str] | None = None


class _Process(Struct, rename="pascal"):
    env: list[str] | None = None


class _Config(Struct):
    config: _Process


def check_variables(variables: Iterable[str], where: str) -> None:
    """Refuse an image's ``NAME=value`` entries that would reach beyond the container."""
    for variable in variables:
        name, equals, _ = variable.partition("=")
        # Podman takes a name with no value from the host.
        if not equals or (name.startswith(_READ_BY_HOOKS) and not _HARMLESS.fullmatch(variable)):
            raise BadInputError(f"{where} sets {quoted(name)}, which could act on this machine.")


@contextmanager
def loaded(bundle: Bundle, engine: Engine, progress: Progress) -> Iterator[Image]:
    """It is removed again, since Podman would take it for a cached step of a later build."""
    progress.step("Loading the bundle's image")
    size, work = bundle.stored[IMAGE].size, home.cache_dir("work")
    home.require_space(work, 2 * size, "Unpacking the bundle's image")
    require_engine_space(engine, 2 * size, "The bundle's image")
    name = f"localhost/envbuild-replay:{uuid.uuid4().hex[:12]}"
    try:
        with home.scratch() as folder:
            theirs, ours = folder / "theirs.tar", folder / "ours.tar"
            bundle.unpack({IMAGE: theirs})
            _rewrite(theirs, ours, name, f"The image in {bundle.path}")
            theirs.unlink()
            engine.load(ours)
        if not (image := engine.image(name)):
            raise UnavailableError(f"The engine ({engine.name}) did not load the bundle's image.")
        yield image
    finally:
        engine.remove_image(name)


def _rewrite(source: Path, destination: Path, name: str, where: str) -> None:
    """Keep only its configuration and layers. Its own names would replace the user's images."""
    try:
        with tarfile.open(source, "r:") as theirs, tarfile.open(destination, "w") as ours:
            members = {
                posixpath.normpath(m.name): m
                for m, _ in zip(theirs, range(MAX_ENTRIES), strict=False)
            }

            def member(path: str) -> tarfile.TarInfo:
                found = members[posixpath.normpath(path)]
                # Engines write a layer that occurs twice as a link.
                if found.issym():
                    beside = posixpath.join(posixpath.dirname(found.name), found.linkname)
                    found = members[posixpath.normpath(beside)]
                if not found.isfile() or found.issparse():
                    raise KeyError(path)
                return found

            def text(path: str) -> bytes:
                return (theirs.extractfile(member(path)) or io.BytesIO()).read(4 * CHUNK)

            [manifest] = msgspec.json.decode(text("manifest.json"), type=tuple[_Manifest])
            config = msgspec.json.decode(text(manifest.config), type=_Config).config
            check_variables(config.env or (), where)
            kept = [member(path) for path in (manifest.config, *manifest.layers)]
            numbers = {found: str(number) for number, found in enumerate(kept)}
            for found, number in numbers.items():
                ours.addfile(_header(number, found.size), theirs.extractfile(found))
            first, *layers = (numbers[found] for found in kept)
            listing = msgspec.json.encode([_Manifest(first, layers, [name])])
            ours.addfile(_header("manifest.json", len(listing)), io.BytesIO(listing))
    except (tarfile.TarError, msgspec.MsgspecError, KeyError, ValueError, RecursionError) as error:
        raise BadInputError(
            f"{where} is not one that an engine saved: {error}.", "--rebuild does without it."
        ) from error


def _header(name: str, size: int) -> tarfile.TarInfo:
    header = tarfile.TarInfo(name)
    header.size = size
    return header
