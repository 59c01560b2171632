"""Running a command in an image the way that one would run it outside."""

import os
from collections.abc import Sequence
from pathlib import Path

from envbuild.engines.container_job import WORK
from envbuild.engines.engine import Engine, Image
from envbuild.engines.gpu.gpu_access import NO_GPUS, GpuRequest
from envbuild.engines.gpu.pass_through import DRIVER_HINT, TOOLKIT_HINT, blames_driver, pass_through
from envbuild.engines.interactive import Session, attach
from envbuild.engines.mounts import Volume
from envbuild.image.inventory import stack_of
from envbuild.matrix.tables import GLOBAL
from envbuild.nvidia.host import kernel_module
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.nvidia.host.local_machine import local_gpus
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError, quoted
from envbuild.util.progress import SILENT, Progress

HOME = "/home/user"


def run(
    engine: Engine,
    image: Image,
    command: Sequence[str],
    *,
    volumes: Sequence[str] = (),
    variables: Sequence[str] = (),
    ports: Sequence[str] = (),
    gpus: str | None = None,
    progress: Progress = SILENT,
) -> int:
    """Run with the GPUs, the current folder, the user's id and a home that lasts."""
    mounts = [(Path.cwd(), WORK), (home.data_dir("home"), HOME)]
    given = [_parse_volume(volume) for volume in volumes]
    taken = {volume.target.rstrip("/") for volume in given}
    if engine.is_remote:
        progress.note("The engine is on another machine, so no folder of this one is mounted.")
        mounts = []
    request = _gpu_request(engine, image, gpus, progress)
    licensed, licence_files = licences(image)
    session = Session(
        image=image.id,
        command=command or ["bash"],
        mounts=[(source, target) for source, target in mounts if target not in taken],
        workdir=WORK,
        volumes=[*given, *([] if engine.is_remote else licence_files)],
        variables=[
            f"HOME={HOME}",
            *licensed,
            *variables,
            *_gpu_variables(request, image, variables),
        ],
        ports=ports,
        gpus=request,
    )
    return attach(engine, session)


def licences(image: Image) -> tuple[list[str], list[Volume]]:
    """This machine's licence settings for the image's frameworks, and the files that they name."""
    stack, known = stack_of(image), GLOBAL.frameworks
    names = (known[f].licence_variable for f in (stack.frameworks if stack else ()) if f in known)
    variables, volumes = [], []
    for name in (name for name in names if name and name in os.environ):
        # A list of files and of servers, which are written port@host.
        places = os.environ[name].split(":")
        for number, place in enumerate(places):
            if place and os.path.exists(place):
                places[number] = f"/licences/{number}-{Path(place).name}"
                volumes.append(Volume(str(Path(place).resolve()), places[number], "ro"))
        variables.append(f"{name}={':'.join(places)}")
    return variables, volumes


def _parse_volume(text: str) -> Volume:
    source, target, options = [*text.split(":", 2), "", ""][:3]
    if ":" in text and not (source and target):
        raise BadInputError(f"{quoted(text)} is not a mount.", "Write it like -v ./data:/data:ro")
    # Older engines take ./data:/data for the name of a volume.
    if source.startswith((".", "~")):
        source = os.path.realpath(os.path.expanduser(source))
    return Volume(source, target, options)


def _gpu_request(
    engine: Engine, image: Image, gpus: str | None, progress: Progress
) -> GpuRequest | None:
    """Only ``--gpus`` makes it an error to get none."""
    selection = Selection.parse(gpus)
    if selection.is_none or (gpus is None and not engine.is_remote and not has_gpu(selection)):
        return None
    request, refusal = pass_through(engine, image.id, selection)
    if request is None:
        problem = f"The engine does not pass a GPU through. {refusal.rstrip('.')}."
        hint = DRIVER_HINT if blames_driver(refusal) else TOOLKIT_HINT
        if gpus is not None:
            raise UnavailableError(problem, hint)
        progress.note(f"{problem} Running without one. {hint}")
    return request


def has_gpu(selection: Selection) -> bool:
    found = local_gpus(selection)
    # Some distributions leave nvidia-smi out of the driver's package.
    return bool(kernel_module.module_version() if found is None else found)


def given_variables(given: Sequence[str]) -> dict[str, str]:
    """From ``-e``, where a bare name stands for its value here."""
    asked = {}
    for name, equals, value in (variable.partition("=") for variable in given):
        if equals or name in os.environ:
            asked[name] = value if equals else os.environ[name]
    return asked


def _gpu_variables(request: GpuRequest | None, image: Image, given: Sequence[str]) -> list[str]:
    """What the GPUs need, where it differs from what ``-e`` gave."""
    asked = given_variables(given)
    needed = request.environment(image.variables, asked) if request else NO_GPUS | asked
    return [f"{name}={value}" for name, value in needed.items() if asked.get(name) != value]
