"""The base image: pulled where a registry answers, and bootstrapped where none does."""

import hashlib
import os
import re

from envbuild.engines.engine import Engine, Image, Job
from envbuild.engines.registry_logins import Repository, find_login, how_to_log_in, lent
from envbuild.image import disk_space
from envbuild.image.bootstrap import bootstrap
from envbuild.image.render_context import default_base
from envbuild.indexes.settings import Sources
from envbuild.model.request import check_image_name
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.progress import SILENT, Progress

# Under localhost, so that an engine which lacks it never asks a public registry for the name.
REPOSITORY = "localhost/envbuild-base"
_BOOTSTRAPPED = f"{REPOSITORY}:bookworm-bootstrapped"
_PATIENCE = 8
_OWN_BASE_PATIENCE = 60
_SIZE = 400e6
_DENIED = re.compile(r"unauthorized|denied|authentication|credentials|username|\b40[13]\b", re.I)


def ensure_base(engine: Engine, sources: Sources, progress: Progress = SILENT) -> Image:
    """Debian, under a local name. ``ENVBUILD_BASE_IMAGE`` names a mirror's copy to pull instead."""
    mirror = os.environ.get("ENVBUILD_BASE_IMAGE")
    origin = check_image_name(mirror) if mirror else default_base()
    pulled = f"{REPOSITORY}:{hashlib.sha256(origin.encode()).hexdigest()[:12]}"
    with home.exclusive(f"base-{engine.name}", progress):
        # Naming a mirror is a wish to use it, so it is tried even with a bootstrapped base at hand.
        if found := engine.image(pulled) or (None if mirror else engine.image(_BOOTSTRAPPED)):
            return found
        disk_space.require_engine_space(engine, _SIZE, "The base image")
        if (mirror or not sources.mirrors_only) and _pull(engine, origin, pulled, progress):
            return _present(engine, pulled)
        if not engine.image(_BOOTSTRAPPED):
            progress.step("Bootstrapping the base image from Debian's packages")
            with home.scratch() as folder:
                home.require_space(folder, _SIZE, "Bootstrapping the base image")
                engine.import_filesystem(bootstrap(folder, sources), _BOOTSTRAPPED)
        return _present(engine, _BOOTSTRAPPED)


def _pull(engine: Engine, origin: str, name: str, progress: Progress) -> bool:
    progress.step("Pulling the base image")
    try:
        if not engine.image(origin):
            engine.pull(origin, _PATIENCE)
    except UnavailableError as error:
        progress.note(f"{error.message.rstrip('.')}. Using a bootstrapped base instead.")
        return False
    engine.tag(origin, name)
    return True


def ensure_own_base(engine: Engine, ref: str, progress: Progress = SILENT) -> Image:
    """An image that the user names, pulled with their login if the engine lacks it."""
    if not engine.image(ref):
        progress.step(f"Pulling {ref}")
        repository = Repository.of(ref)
        login = find_login(engine.name, repository, progress)
        try:
            with lent(engine, repository.host, login):
                engine.pull(ref, _OWN_BASE_PATIENCE)
        except UnavailableError as error:
            hint = "Check the name, log in to its registry, or load the image into the engine."
            if _DENIED.search(error.message):
                tried = f"The login is from {login.origin}." if login else "No login was found."
                hint = f"{tried} Check the name. {how_to_log_in(engine.name, repository.host)}"
            raise UnavailableError(
                login.redact(error.message) if login else error.message, hint
            ) from None
    return _present(engine, ref)


def glibc_of(engine: Engine, image: Image) -> str:
    """The image's glibc, which decides the wheels that it can take."""
    outcome = engine.run(Job(image.id, ["sh", "-c", "getconf GNU_LIBC_VERSION"], 60))
    if found := re.search(r"glibc ([0-9]+\.[0-9]+)", outcome.stdout):
        return found[1]
    raise BadInputError(
        f"{image.ref} has no glibc, which every CUDA library needs.",
        "Use a base such as Debian, Ubuntu or Rocky Linux; Alpine will not do.",
    )


def _present(engine: Engine, ref: str) -> Image:
    if found := engine.image(ref):
        return found
    raise UnavailableError(f"{ref} was removed while it was being prepared.", "Try again.")
