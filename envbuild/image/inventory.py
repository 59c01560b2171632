"""The images that envbuild made: listing them, and removing them and nothing else.

Labels cannot tell, since an image derived from ours inherits them. An image is ours if its id was
recorded when it was built, or if it bears one of our generated names.
"""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, structs

from envbuild.engines.engine import Engine, Image
from envbuild.image import base_image
from envbuild.image.disk_space import stored_chains
from envbuild.image.render_context import LAYERS_LABEL, STACK_LABEL, download_folder
from envbuild.model.stack import Stack
from envbuild.util import home
from envbuild.util.errors import BadInputError

REPOSITORY = "envbuild"
STAGES = "localhost/envbuild-stage"
"""What sealed builds start from. These images are build cache, which needs a name."""
_GENERATED = re.compile(rf"(?:localhost/)?({REPOSITORY}:[a-z0-9.-]*py[0-9.]+-[0-9a-f]{{8,16}})")
# Every instruction of our Dockerfiles that stores anything names a path that starts so.
_CACHE_MARKER = "/opt/envbuild"
_LAYER_MARKER = "/opt/envbuild-layer"
_DAY = 24 * 3600


class Record(Struct, frozen=True):
    """What is remembered of an image, in ``images/<id>.json``."""

    schema: int = 1
    used: float = 0
    requests: tuple[str, ...] = ()
    """The requests for which this is the latest image."""
    tags: tuple[str, ...] = ()
    """The names given with ``--tag``."""
    level: str | None = None
    status: str | None = None
    certify: Literal["held", "spare"] | None = None
    """Set while only ``certify`` has wanted it. A spare one may go when the disk runs low."""


class Entry(Struct, frozen=True):
    ref: str
    id: str
    tags: tuple[str, ...]
    size: int
    stack: Stack | None
    level: str | None
    status: str | None
    superseded: bool


class Pruned(Struct, frozen=True):
    removed: tuple[str, ...]
    kept: tuple[str, ...]
    """Images that a container, another image or a name of the user's still needs."""
    containers: int


def record_image(image: Image, **changes: object) -> None:
    """Note an image as ours, or change what is noted of it."""
    _change(image.id, **changes)


def hold(image_id: str, *, fresh: bool) -> None:
    """Note that ``certify`` is using an image, which it has just built if ``fresh``."""
    if fresh or (_read(image_id) or Record()).certify:
        _change(image_id, certify="held")


def release(image_id: str) -> None:
    if (_read(image_id) or Record()).certify:
        _change(image_id, certify="spare")


def spare_images(engine: Engine) -> list[Entry]:
    """Those that ``certify`` has finished with and nobody has named, the longest unused first."""
    entries = reversed(list_images(engine))
    return [e for e in entries if not e.tags and (_read(e.id) or Record()).certify == "spare"]


def remove_with_layers(engine: Engine, image_id: str) -> None:
    """Remove an image, and give back the disk of the layers that no other has."""
    if _remove(engine, image_id):
        engine.free_layers(_LAYER_MARKER)


def record_result(
    image: Image, request: str, status: str, level: str | None, tags: Sequence[str]
) -> None:
    """Note the outcome of a ``make``."""
    known = _read(image.id) or Record()
    requests = tuple(dict.fromkeys([*known.requests, request]))
    names = tuple(dict.fromkeys([*known.tags, *tags]))
    record_image(image, requests=requests, tags=names, status=status, level=level, certify=None)


def list_images(engine: Engine) -> list[Entry]:
    """Our images in this engine, the last used first."""
    found = [(image, _read(image.id)) for image in engine.images()]
    ours = [(image, record or Record()) for image, record in found if record or _our_name(image)]
    ours.sort(key=lambda pair: pair[1].used, reverse=True)
    entries, answered = [], set[str]()
    for image, record in ours:
        name = _our_name(image)
        replaced = bool(record.requests) and answered.issuperset(record.requests)
        # An image that failed its checks replaces none.
        answered.update(record.requests if record.status == "passed" else ())
        entries.append(
            Entry(
                ref=name or next(iter(image.tags), image.id),
                id=image.id,
                tags=tuple(tag for tag in image.tags if not _GENERATED.fullmatch(tag)),
                size=image.size,
                stack=stack_of(image),
                level=record.level,
                status=record.status,
                superseded=not image.tags or (replaced and len(image.tags) == 1 and bool(name)),
            )
        )
    return entries


def prune(engine: Engine | None, names: Sequence[str] = (), *, everything: bool = False) -> Pruned:
    """Remove the named images; with none, the superseded ones; with ``everything``, all of ours.

    Locks and the containers' home always stay.
    """
    removed: list[str] = []
    kept: list[str] = []
    containers = engine.remove_left_containers(stopped=True) if engine else 0
    entries = list_images(engine) if engine else []
    chosen = [_named(engine, entries, name) for name in names]
    chosen = chosen or [entry for entry in entries if everything or entry.superseded]
    if engine:
        # Other images' sources were compiled in such steps, which may have taken hours.
        spared = engine.idle_steps() if chosen and not everything else set()
        for entry in dict.fromkeys(entry.id for entry in chosen):
            name = next(found.ref for found in chosen if found.id == entry)
            (removed if _remove(engine, entry) else kept).append(name)
        if everything:
            for tag in _tags_in(engine, STAGES):
                engine.remove_image(tag)
            engine.prune_all_builds(_CACHE_MARKER)
            for tag in _tags_in(engine, base_image.REPOSITORY):
                (removed if engine.remove_image(tag) else kept).append(tag)
        elif removed:
            engine.free_layers(_LAYER_MARKER, spared)
    if not names:
        _prune_files(everything)
    return Pruned(tuple(removed), tuple(kept), containers)


def _tags_in(engine: Engine, repository: str) -> list[str]:
    tags = (tag for image in engine.images() for tag in image.tags)
    return [tag for tag in tags if tag.startswith(f"{repository}:")]


def _named(engine: Engine | None, entries: Sequence[Entry], name: str) -> Entry:
    image = engine.image(name) if engine else None
    if entry := next((entry for entry in entries if image and entry.id == image.id), None):
        return entry
    raise BadInputError(f"{name} is no image of envbuild's.", "`envbuild images` lists them.")


def _remove(engine: Engine, image_id: str) -> bool:
    image = engine.image(image_id)
    if image is None:
        return True
    given = (_read(image_id) or Record()).tags
    ours = [tag for tag in image.tags if _GENERATED.fullmatch(tag) or _among(tag, given)]
    for name in ours if image.tags else [image_id]:
        engine.remove_image(name)
    if engine.image(image_id):
        return False
    _path(image_id).unlink(missing_ok=True)
    _remove_downloads(engine, image)
    return True


def _remove_downloads(engine: Engine, removed: Image) -> None:
    """Remove the cached download stages of an image's layers, unless another has the layer."""
    unused = set(filter(None, removed.labels.get(LAYERS_LABEL, "").split(",")))
    for chain in stored_chains(engine):
        unused -= set(chain)
    for digest in unused:
        engine.prune_build_cache(download_folder(digest))


def _among(tag: str, given: Sequence[str]) -> bool:
    """Engines complete a short name with a registry and ``:latest``."""
    spellings = (
        f"{p}{name}{s}" for name in given for p in ("", "localhost/") for s in ("", ":latest")
    )
    return tag in spellings


def _prune_files(everything: bool) -> None:
    home.sweep()
    # Another envbuild may be using what is recent.
    home.clean_cache("work", older_than=_DAY)
    home.clean_cache("logs", older_than=30 * _DAY)
    if everything:
        for name in ("logs", "apt", "uv", "conda", "files", "metadata", "stubs"):
            home.clean_cache(name)
        for secret in home.cache_dir("secrets").glob("sources-*"):
            secret.unlink(missing_ok=True)


def _our_name(image: Image) -> str | None:
    matches = (_GENERATED.fullmatch(tag) for tag in image.tags if STACK_LABEL in image.labels)
    return next((found[1] for found in matches if found), None)


def stack_of(image: Image) -> Stack | None:
    """The stack that an image's label names."""
    with suppress(msgspec.MsgspecError):
        return msgspec.json.decode(image.labels.get(STACK_LABEL, ""), type=Stack)
    return None


def _change(image_id: str, **changes: object) -> None:
    changed = structs.replace(_read(image_id) or Record(), used=time.time(), **changes)
    home.write_atomic(_path(image_id), msgspec.json.encode(changed))


def _path(image_id: str) -> Path:
    return home.data_dir("images") / f"{image_id.removeprefix('sha256:')}.json"


def _read(image_id: str) -> Record | None:
    with suppress(OSError, msgspec.MsgspecError):
        return msgspec.json.decode(_path(image_id).read_bytes(), type=Record)
    return None
