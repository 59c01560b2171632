"""Whether a build will fit, judged before anything is downloaded."""

import os
import shutil
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from envbuild.engines.engine import Engine, Image, Job
from envbuild.image.render_context import LAYERS_LABEL, Context, Slice
from envbuild.util import home

# CUDA libraries and frameworks take about twice their download once unpacked and compiled.
_UNPACKED = 2.1
# Compilers unpack to twice as much again.
_TOOLS = 2
# The compiler, the installers and apt's lists.
_FIRST_STAGES = 900e6


def space_needed(
    engine: Engine, context: Context, *, no_cache: bool, files: Mapping[str, Path] | None = None
) -> float:
    """The size of the layers that no image in the engine has yet, and room to store them.

    ``files``, by their place in the context, are measured instead of believing the lock.
    """
    chains = [] if no_cache else stored_chains(engine)
    shared = max((shared_layers(context.chain, chain) for chain in chains), default=0)
    sizes = [_layer_size(layer, files) for layer in context.layers[shared:]]
    if sizes:
        sizes += [_layer_size(layer, files) * _TOOLS for layer in context.passing]
    spare = max(sizes, default=0) * engine.layer_copies
    return sum(sizes) + spare + (0 if chains else _FIRST_STAGES)


def _layer_size(layer: Slice, files: Mapping[str, Path] | None) -> float:
    if files is None:
        # The engine keeps a layer's downloads in its build cache.
        return sum(layer.downloads.values()) * (_UNPACKED + 1)
    folder = "layers/built/" if layer.is_built else f"layers/{layer.name}/"
    own = [path for place, path in files.items() if place.startswith(folder)]
    # The engine also keeps a copy of the context.
    return sum(path.stat().st_size + _unpacked(path) for path in own)


def _unpacked(path: Path) -> float:
    usual = path.stat().st_size * _UNPACKED
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as z:
        return max(usual, sum(member.file_size for member in z.infolist()))
    return usual


def stored_chains(engine: Engine) -> list[list[str]]:
    """The layers of each image that envbuild has built there."""
    return [i.labels[LAYERS_LABEL].split(",") for i in engine.images() if LAYERS_LABEL in i.labels]


def shared_layers(ours: list[str], theirs: list[str]) -> int:
    """How many layers two images have in common, counted from the base."""
    return sum(takewhile(bool, map(str.__eq__, ours, theirs)))


def require_engine_space(
    engine: Engine, needed: float, what: str, base: Image | None = None
) -> None:
    """Refuse work that the engine's disk cannot hold."""
    if (free := free_space(engine, base)) is not None:
        home.require_space(engine.storage, needed, what, free)


def free_space(engine: Engine, image: Image | None) -> int | None:
    """On the engine's disk. An image with ``df`` in it lets a far engine be asked."""
    if not engine.is_remote and os.path.isdir(engine.storage):
        return shutil.disk_usage(engine.storage).free
    fields = engine.run(Job(image.id, ["df", "-Pk", "/"], 60)).stdout.split() if image else []
    return int(fields[-3]) * 1024 if len(fields) > 3 and fields[-3].isdigit() else None
