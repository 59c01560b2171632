"""Whether there is a container engine, and whether it passes GPUs through."""

import os
import shutil
from typing import Literal

from msgspec import Struct, structs

from envbuild.engines import embedded_engine
from envbuild.engines.discovery import engine_choice, existing_engine
from envbuild.engines.engine import Engine
from envbuild.engines.gpu.pass_through import TOOLKIT_HINT, pass_through, smi_in
from envbuild.image.base_image import REPOSITORY
from envbuild.image.render_context import STACK_LABEL
from envbuild.matrix.causes import Cause
from envbuild.nvidia.host import smi_errors, smi_query
from envbuild.nvidia.host.description import Description, Finding
from envbuild.util.errors import UnavailableError

_UNSEEN = "The engine is on another machine, whose GPUs only a container can show."


class PassThrough(Struct, frozen=True):
    status: Literal["works", "fails", "not tested"]
    detail: str
    method: str | None = None


def connect(choice: str | None) -> tuple[Engine | None, str | None, list[Finding]]:
    """The engine that ``make`` would use, its name, and what stands in the way."""
    choice = engine_choice(choice)
    passed_over = []
    if choice == "auto" and (shutil.which("docker") or os.environ.get("DOCKER_HOST")):
        try:
            return *_open("docker"), []
        except UnavailableError as error:
            passed_over = [structs.replace(trouble(error), severity="warning")]
    try:
        return *_open(choice), passed_over
    except UnavailableError as error:
        return None, None, [*passed_over, trouble(error)]


def _open(choice: str) -> tuple[Engine | None, str]:
    engine = existing_engine(choice)
    if engine is None:
        embedded_engine.check_machine()
        return None, "embedded, which `envbuild make` installs when it is first needed"
    return engine, engine.description + (" (on another machine)" if engine.is_remote else "")


def trouble(error: UnavailableError) -> Finding:
    return Finding("engine", error.message, error.hint or "Restart it, or choose another --engine.")


def try_gpus(engine: Engine, host: Description) -> tuple[PassThrough, Description]:
    """Ask a container for its GPUs, and add what that shows to the machine's description."""
    if not host.gpus and not engine.is_remote:
        return PassThrough("not tested", "there is no working GPU to pass through"), host
    image = _own_image(engine)
    if image is None:
        if engine.is_remote:
            unseen = Finding(Cause.UNKNOWN, _UNSEEN, "Run `envbuild base` first.", "warning")
            host = Description(problems=(unseen,))
        return PassThrough("not tested", "there is no image; `envbuild base` gets one"), host
    request, refusal = pass_through(engine, image)
    # An engine may take the request and still hand over nothing.
    if request and (inside := smi_query.query(smi_in(engine, image, request))).gpus:
        count = len(inside.gpus)
        detail = f"a container sees {count} GPU{'s' * (count > 1)} ({request.method})"
        return PassThrough("works", detail, request.method), inside if engine.is_remote else host
    reason = refusal.rstrip(".") or "A container starts, but sees no GPU"
    problem = next(
        (p for p in smi_errors.findings(refusal) if p.cause != Cause.CONTAINER_NO_GPU),
        Finding(
            Cause.CONTAINER_NO_GPU, f"The engine passes no GPU through. {reason}.", TOOLKIT_HINT
        ),
    )
    failed = PassThrough("fails", "a container gets no GPU")
    return failed, structs.replace(host, problems=(*host.problems, problem))


def _own_image(engine: Engine) -> str | None:
    """The smallest image that envbuild made. No other is run unasked."""
    ours = (
        image
        for image in engine.images()
        if STACK_LABEL in image.labels or any(t.startswith(f"{REPOSITORY}:") for t in image.tags)
    )
    smallest = min(ours, key=lambda image: image.size, default=None)
    return smallest.id if smallest else None
