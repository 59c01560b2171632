"""Building a stranger's lock, so that none of its files meets a secret or the network.

Any locked file can bring code that a later step runs: a ``.pth`` file, a ``bin/python``, a library.
An ordinary build keeps its secrets from that code too. But it contacts the URLs that the lock
names, and only a filter inside each step takes the network away. Here one build does all that needs
the package sources and holds no locked file. A second one, to which the engine gives no network,
installs files that were fetched beforehand.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from envbuild.engines.build_spec import BuildSpec
from envbuild.engines.engine import Engine, Image
from envbuild.image import disk_space
from envbuild.image.build_image import Bases, ensure_bases, image_name, run_build, spec_for
from envbuild.image.build_log import BuildLog
from envbuild.image.context_folder import installers, write_files
from envbuild.image.inventory import REPOSITORY, STAGES, record_image
from envbuild.image.prefetch import UnapprovedUrlError as UnapprovedUrlError
from envbuild.image.prefetch import fetch_files
from envbuild.image.render_context import VERSION_LABEL, Context, render, render_sealed
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import GLOBAL
from envbuild.model.lock import Lock
from envbuild.util import home
from envbuild.util.errors import BadInputError
from envbuild.util.progress import SILENT, Progress


@home.in_use()
def build_sealed(
    lock: Lock, engine: Engine, sources: Sources, progress: Progress = SILENT
) -> Image:
    """The image for a lock that is not trusted. It has the same files as the ordinary one.

    A wheel's own URL is contacted only if it is in ``sources.wheel_urls``. The lock's base is
    trusted, so the user must have agreed to it.
    """
    check_variables(lock)
    bases = ensure_bases(lock, engine, sources, progress)
    trusted, sealed = render_sealed(lock)
    prefix = f"{REPOSITORY}:sealed-{sealed.name}"
    ref = _name(prefix, trusted.digest, sealed.digest, bases.system.id)
    with home.exclusive(f"build-{engine.name}-{ref[-8:]}", progress):
        if found := _ordinary(lock, bases, engine) or engine.image(ref):
            progress.note("This image is already built.")
            return found
        files = fetch_files(lock, sources, progress)
        needed = disk_space.space_needed(engine, sealed, no_cache=False, files=files)
        disk_space.require_engine_space(engine, needed, "This image", bases.debian)
        progress.step("Starting the build")
        stages = _trusted_stages(trusted, bases, engine, sources, progress)
        with _written(sealed, files, "sealed") as folder:
            platform = lock.platform if engine.emulates_amd64 else None
            spec = BuildSpec(folder, ref, stages, {}, platform, sealed=True)
            image = run_build(spec, engine, sources, BuildLog(sealed, (), progress), progress)
    record_image(image)
    return image


def check_variables(lock: Lock) -> None:
    """An image's variables reach the hooks of a container runtime, which run on the host."""
    known = {
        name
        for framework in GLOBAL.frameworks.values()
        for given in (*framework.variables_with.values(), *(b.variables for b in framework.builds))
        for name in given
    }
    if unknown := sorted(set(lock.variables) - known):
        raise BadInputError(
            f"The lock sets {', '.join(unknown)} in the image, which no framework needs.",
            "If a later envbuild wrote it, upgrade yours.",
        )


def _ordinary(lock: Lock, bases: Bases, engine: Engine) -> Image | None:
    """A stranger can choose a lock whose short hash is that of another, so the label must agree."""
    found = engine.image(image_name(render(lock), bases))
    return found if found and found.labels.get(VERSION_LABEL) == lock.digest[:12] else None


def _name(prefix: str, *inputs: str) -> str:
    """Unlike any ordinary name, and with a hash too long to be matched on purpose."""
    return f"{prefix}-{hashlib.sha256(' '.join(inputs).encode()).hexdigest()[:16]}"


def _trusted_stages(
    context: Context, bases: Bases, engine: Engine, sources: Sources, progress: Progress
) -> dict[str, str]:
    """Build the installers, and the system with its Debian packages. Gives their names."""
    # Neither the Debian packages nor a base of the user's has a bearing on the installers.
    plain, _ = render_sealed(structs.replace(context.lock, apt=(), base=None))
    names = {
        "INSTALLERS": _name(f"{STAGES}:installers", plain.digest, bases.debian.id),
        "SYSTEM": _name(f"{STAGES}:system", context.digest, bases.system.id),
    }
    for ref, target in zip(names.values(), ("installers", None), strict=True):
        with home.exclusive(f"build-{engine.name}-{ref[-8:]}", progress):
            if engine.image(ref):
                continue
            with _written(context, installers(context, sources), "context") as folder:
                base = bases.debian.ref
                spec = spec_for(context, folder, ref, engine, base, sources, folder.parent)
                reader = BuildLog(context, (), progress)
                run_build(replace(spec, target=target), engine, sources, reader, progress)
    return names


@contextmanager
def _written(context: Context, files: Mapping[str, Path], name: str) -> Iterator[Path]:
    """Docker sends only what has changed since the last context whose folder had this name."""
    with home.scratch() as parent:
        folder = parent / name
        folder.mkdir()
        write_files(context, files, folder)
        yield folder
