"""Running a command in a ``.sif`` file as in an image, and giving it GPUs."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from envbuild.engines.container_job import WORK
from envbuild.engines.engine import Image
from envbuild.engines.gpu.gpu_access import GpuRequest
from envbuild.engines.mounts import csv_field, plain_path
from envbuild.engines.sif_container import SPECIAL_IN_PATHS, Launch, Sif
from envbuild.image.render_context import LOCK_IN_IMAGE
from envbuild.image.run_command import HOME, given_variables, has_gpu, licences
from envbuild.model.lock import Lock, parse_lock
from envbuild.nvidia import forward_compatibility
from envbuild.nvidia.host.driver_files import find_driver
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.nvidia.host.local_machine import local_machines
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError, quoted
from envbuild.util.progress import SILENT, Progress

_COMPAT = "/usr/local/cuda/compat"
_GRACE_SECONDS = 10
# For SELinux and Docker Desktop, which Apptainer has no use for.
_IDLE_OPTIONS = {"rw", "z", "Z", "cached", "delegated", "consistent"}


def run_sif(
    ref: str,
    command: Sequence[str],
    *,
    volumes: Sequence[str] = (),
    variables: Sequence[str] = (),
    ports: Sequence[str] = (),
    gpus: str | None = None,
    progress: Progress = SILENT,
) -> int:
    """Run with the GPUs, the current folder and a home that lasts, on this machine's network."""
    _check_ports(ports)
    _check_names(variables)
    selection, mounts = Selection.parse(gpus), [_mount(volume) for volume in volumes]
    with Sif(ref, progress) as sif, ExitStack() as links:
        licensed, licence_files = licences(Image(ref, "", labels=sif.labels))
        asked = given_variables([*licensed, *variables])
        # Apptainer keeps this one to itself.
        program = ["env", f"HOME={asked.pop('HOME')}"] if "HOME" in asked else []
        program += command or ["bash"]
        request = _gpus(sif, selection, gpus is not None, progress)
        mounts += [(Path(file.source), file.target, True) for file in licence_files]
        flags = _folder_flags(mounts, links)
        given = {**(request.variables if request else {}), **asked}
        with sif.launch(program, given, gpus=request is not None, flags=flags) as launch:
            return _attach(launch)


def lock_in(sif: Sif) -> Lock | None:
    text = sif.read_text(LOCK_IN_IMAGE)
    return None if text is None else parse_lock(text, f"The lock in {sif.ref}")


def gpu_request(sif: Sif, selection: Selection) -> GpuRequest:
    """``--nv`` binds the driver and every GPU, so CUDA's own variables choose among them."""
    with suppress(UnavailableError):
        # This makes the device nodes that are missing after a boot. A container cannot.
        find_driver()
    variables = {} if selection.devices is None else selection.variables
    if _compat_helps(sif, selection):
        variables["LD_LIBRARY_PATH"] = f"{_COMPAT}:{sif.variables.get('LD_LIBRARY_PATH', '')}"
    return GpuRequest("direct", variables=variables)


def _compat_helps(sif: Sif, selection: Selection) -> bool:
    """Whether the file has a newer driver of its own that runs on this one and these GPUs."""
    with suppress(BadInputError):
        if (lock := lock_in(sif)) and (cuda := lock.cuda_compat):
            machines = forward_compatibility.given(local_machines(selection), cuda)
            return bool(machines) and all(
                forward_compatibility.serves(machine, cuda) for machine in machines
            )
    return False


def _gpus(sif: Sif, selection: Selection, insist: bool, progress: Progress) -> GpuRequest | None:
    """Only ``--gpus`` makes it an error to get none."""
    if selection.is_none:
        return None
    if not has_gpu(selection):
        if insist:
            raise UnavailableError(
                "This machine has no NVIDIA GPU with a working driver.",
                "On a cluster, ask for a node that has one. `envbuild doctor` says more.",
            )
        return None
    tried = sif.capture(["true"], {"LD_PRELOAD": "libcuda.so.1"}, gpus=True)
    if "cannot be preloaded" in tried.stderr:
        problem = f"With --nv, {sif.apptainer.description} gives the container no libcuda."
        hint = "It takes the driver's libraries from `ldconfig -p`, which must list them."
        if insist:
            raise UnavailableError(problem, hint)
        progress.note(f"{problem} Running without a GPU. {hint}")
        return None
    return gpu_request(sif, selection)


def _check_ports(ports: Sequence[str]) -> None:
    if moved := next((p for p in ports if not re.fullmatch(r"([0-9-]+)(:\1)?(/\w+)?", p)), None):
        raise BadInputError(
            f"Apptainer cannot map -p {moved}.",
            "A .sif shares this machine's network: have the program listen where you want it.",
        )


def _check_names(variables: Sequence[str]) -> None:
    """Apptainer sets them with a shell."""
    for name in (variable.partition("=")[0] for variable in variables):
        if not (name.isascii() and name.isidentifier()):
            raise BadInputError(
                f"Apptainer cannot set a variable called {quoted(name)}.",
                "Use letters, digits and underscores.",
            )


def _mount(volume: str) -> tuple[Path, str, bool]:
    """From Docker's ``-v``: the source, the target, and whether it is read-only."""
    found = re.fullmatch(r"([/.~][^:]*):(/[^:]*)(?::([^:]*))?", volume)
    options = set(found[3].split(",")) if found and found[3] else set()
    if not found or options - _IDLE_OPTIONS - {"ro"}:
        raise BadInputError(
            f"Apptainer cannot mount -v {quoted(volume)}.",
            "It has no named volumes. Write it like ./data:/data or /data:/data:ro",
        )
    source = Path(os.path.expanduser(found[1])).resolve()
    if not source.exists():
        raise BadInputError(f"There is no {source} to mount.")
    return source, os.path.normpath(found[2]), "ro" in options


def _folder_flags(given: Sequence[tuple[Path, str, bool]], links: ExitStack) -> list[str]:
    usual = [(Path.cwd(), WORK, False), (home.data_dir("home"), HOME, False)]
    mounts = {mount[1]: mount for mount in (*usual, *given)}
    own_home = links.enter_context(plain_path(home.data_dir("home"), SPECIAL_IN_PATHS))
    flags = [f"--pwd={WORK}", f"--home={own_home}:{HOME}"]
    if mounts[HOME] == usual[1]:
        del mounts[HOME]
    # A folder comes before what is mounted inside it.
    for source, target, read_only in (mounts[target] for target in sorted(mounts)):
        plain = links.enter_context(plain_path(source, SPECIAL_IN_PATHS))
        as_csv = f"{csv_field(f'source={plain}')},{csv_field(f'destination={target}')}"
        flags.append(f"--mount=type=bind,{as_csv}{',ro' * read_only}")
    return flags


def _attach(launch: Launch) -> int:
    process = subprocess.Popen(launch.command, env=launch.env)
    # The command shares the terminal, and Ctrl-C at its prompt is for it alone.
    handler = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_IGN if sys.stdin.isatty() else handler)
    try:
        status = process.wait()
    except KeyboardInterrupt:
        process.terminate()
        with suppress(KeyboardInterrupt, subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        process.kill()
        raise
    finally:
        signal.signal(signal.SIGINT, handler)
    return status if status >= 0 else 128 - status
