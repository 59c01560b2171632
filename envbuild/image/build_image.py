"""Building a context on an engine."""

import hashlib
import shlex
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from envbuild.engines.build_spec import BuildSpec
from envbuild.engines.engine import Engine, Image
from envbuild.image import disk_space
from envbuild.image.base_image import ensure_base, ensure_own_base
from envbuild.image.build_log import BuildLog
from envbuild.image.context_folder import local_files, write_files
from envbuild.image.inventory import REPOSITORY, record_image
from envbuild.image.render_context import Context
from envbuild.indexes.apt_mirror import debian_mirror
from envbuild.indexes.installer_environment import apt_secret, build_secret, ca_bundle
from envbuild.indexes.settings import Sources
from envbuild.indexes.urls import is_loopback
from envbuild.model.lock import Lock
from envbuild.util import home
from envbuild.util.errors import UnavailableError
from envbuild.util.progress import SILENT, Progress


class Bases(NamedTuple):
    debian: Image
    """The installers are built on it."""
    system: Image
    """The image is built on it: Debian too, unless the lock names another."""


@home.in_use()
def build(
    context: Context,
    engine: Engine,
    sources: Sources | None = None,
    *,
    no_cache: bool = False,
    progress: Progress = SILENT,
) -> Image:
    """The image for a context. It is named by context and base, so none is built twice."""
    sources = sources or Sources.discover()
    bases = ensure_bases(context.lock, engine, sources, progress)
    ref = image_name(context, bases)
    with home.exclusive(f"build-{engine.name}-{ref[-8:]}", progress):
        if not no_cache and (found := engine.image(ref)):
            progress.note("This image is already built.")
            return found
        needed = disk_space.space_needed(engine, context, no_cache=no_cache)
        disk_space.require_engine_space(engine, needed, "This image", bases.debian)
        with home.scratch() as name:
            folder = Path(name) / "context"
            files = local_files(context, sources)
            write_files(context, files, folder)
            spec = spec_for(context, folder, ref, engine, bases.debian.ref, sources, Path(name))
            reader = BuildLog(context, [f for f in files if f.endswith(".whl")], progress)
            progress.step("Starting the build")
            image = run_build(replace(spec, no_cache=no_cache), engine, sources, reader, progress)
    record_image(image)
    return image


def ensure_bases(lock: Lock, engine: Engine, sources: Sources, progress: Progress) -> Bases:
    named = lock.base
    if named and lock.has_vendors_base and sources.mirrors_only and not engine.image(named):
        raise UnavailableError(
            f"This image is built on {named}, which --mirrors-only does not pull.",
            "Load it into the engine, or name your registry's copy with --base.",
        )
    own = ensure_own_base(engine, named, progress) if named else None
    debian = ensure_base(engine, sources, progress)
    return Bases(debian, own or debian)


def image_name(context: Context, bases: Bases) -> str:
    key = hashlib.sha256(f"{context.digest} {bases.system.id}".encode()).hexdigest()[:8]
    return f"{REPOSITORY}:{context.name}-{key}"


def build_command(
    context: Context, folder: Path, engine: Engine | None, sources: Sources, progress: Progress
) -> str:
    """The plain command that builds a written context: on this engine, or else on any Docker."""
    tag = f"{REPOSITORY}-context:{context.name}"
    base = ensure_base(engine, sources, progress).ref if engine else None
    if engine and context.lock.base and not context.lock.has_vendors_base:
        ensure_own_base(engine, context.lock.base, progress)
    variables, command = engine.builder(sources, progress) if engine else ({}, ["docker", "build"])
    spec = spec_for(context, folder, tag, engine, base, sources, home.cache_dir("secrets"))
    words = [f"{name}={shlex.quote(value)}" for name, value in variables.items()] + command
    if engine is None and sources.mirrors_only:
        words.append('--build-arg BASE="$(envbuild base --engine docker --mirrors-only)"')
    return " ".join([*words, spec.shell_arguments(command[0])])


def spec_for(
    context: Context,
    folder: Path,
    tag: str,
    engine: Engine | None,
    base: str | None,
    sources: Sources,
    secrets_folder: Path,
) -> BuildSpec:
    """A build that can reach the package sources."""
    mirror = debian_mirror()
    secrets = {}
    if content := build_secret(sources, mirror):
        secrets["sources"] = secrets_folder / f"sources-{hashlib.sha256(content).hexdigest()[:8]}"
        home.write_atomic(secrets["sources"], content, 0o600)
    if context.lock.base and (for_apt := apt_secret(content)):
        secrets["apt"] = secrets_folder / f"sources-{hashlib.sha256(for_apt).hexdigest()[:8]}"
        home.write_atomic(secrets["apt"], for_apt, 0o600)
    if bundle := ca_bundle(sources):
        secrets["ca"] = bundle
    places = [
        *sources.all_urls,
        *filter(None, mirror),
        *(w.url for w in context.lock.wheels if w.url),
    ]
    return BuildSpec(
        folder=folder,
        tag=tag,
        arguments={"BASE": base} if base else {},
        secrets=secrets,
        platform=context.lock.platform if engine is None or engine.emulates_amd64 else None,
        # A container on a bridge has a loopback of its own, where no mirror listens.
        host_network=bool(engine and not engine.has_bridge) or any(map(is_loopback, places)),
    )


def run_build(
    spec: BuildSpec, engine: Engine, sources: Sources, reader: BuildLog, progress: Progress
) -> Image:
    log = home.cache_dir("logs") / f"build-{spec.tag[-8:]}.log"
    output = engine.build(spec, sources, progress)
    try:
        with log.open("w", encoding="utf-8", buffering=1) as file, closing(output):
            for line in map(sources.redact, output):
                file.write(line)
                reader.feed(line)
    except subprocess.CalledProcessError:
        raise reader.failure(log) from None
    if image := engine.image(spec.tag):
        return image
    raise UnavailableError(
        "The build ended, but its image is not in the engine.",
        "If buildx is set to a builder of its own, run `docker buildx use default`.",
    )
