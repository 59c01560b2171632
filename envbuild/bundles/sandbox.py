"""Running a bundle's command with nothing of this machine's but its GPUs, unless more is granted.

``repro`` runs it here too, so that what it records is what a replay will meet. Only a replay has
caps on memory, CPU and processes, since the sender's command is the sender's own.
"""

import re
import tarfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from envbuild.bundles.archive import opened, size_of
from envbuild.bundles.failure import CUT, result_of
from envbuild.bundles.record import CommandResult, RecordedCommand
from envbuild.certification.reports.safe_text import format_count
from envbuild.engines.container_job import WORK, Tail
from envbuild.engines.engine import Engine, GpuRequest, Image, Job, StartError
from envbuild.engines.mounts import Volume
from envbuild.engines.resource_limits import RECORD_ON_EXIT, Cap, Limits
from envbuild.model.target import Machine
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.util.errors import UnavailableError
from envbuild.util.progress import Progress
from envbuild.verification.runtime import ImageRuntime

KEPT = Tail(lines=5000, size=256_000)

_UID = 54321
# The command is not the container's first process, which signals cannot end. Its variables are
# set within, because the engine's hooks read the container's own on the host.
_WRAPPER = 'exec 2>&1; env "$@"; exit $?'
_ALWAYS = {"PYTHONUNBUFFERED": "1"}
# Podman would hand these on, with any password in them.
_PROXIES = [
    spelled(f"{kind}_proxy")
    for kind in ("http", "https", "ftp", "all", "no")
    for spelled in (str.lower, str.upper)
]


@dataclass(frozen=True)
class SandboxPermissions:
    """What the user at this machine allows the command."""

    selection: Selection = field(default_factory=Selection)
    network: bool = False
    volumes: Sequence[Volume] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)

    @property
    def mount_points(self) -> list[str]:
        """Where the volumes appear in the container."""
        return [volume.target for volume in self.volumes]


class CommandRun(NamedTuple):
    result: CommandResult
    output: str
    """Its end."""
    caps_hit: Sequence[Cap]

    @property
    def stopped_by(self) -> list[Cap]:
        """The caps that may have decided the result. Being slowed matters only to a time limit."""
        return [cap for cap in self.caps_hit if cap != "cpus" or self.result.timed_out]


@dataclass(frozen=True)
class Sandbox:
    engine: Engine
    image: Image
    grants: SandboxPermissions
    gpus: GpuRequest | None
    machines: tuple[Machine, ...]
    """The GPUs that a command gets."""
    folder: Callable[[tarfile.TarFile], None]

    def run(self, call: RecordedCommand, progress: Progress) -> tuple[CommandResult, str]:
        """What came of the command, and the end of its output."""
        result, output, _ = self.run_capped(call, progress)
        return result, output

    def run_capped(self, call: RecordedCommand, progress: Progress) -> CommandRun:
        """As :meth:`run`, and which of the caps the command hit."""
        progress.step("Running the command")
        job = self._job(call, call.command)
        status, output, caps_hit = self.engine.run_capped(job, KEPT, progress)
        if len(output.encode()) >= KEPT.size or output.count("\n") >= KEPT.lines:
            # The cut may have left half of a secret, which nothing would recognise.
            rest = re.sub(r"^\S{0,500}\s?", "", output)
            output = f"{CUT}\n{rest}"
        return CommandRun(result_of(status, output), output, caps_hit)

    def shell(self, call: RecordedCommand, *, terminal: bool) -> int:
        return self.engine.run_attached(self._job(call, ["bash"]), terminal=terminal)

    def _job(self, call: RecordedCommand, command: Sequence[str]) -> Job:
        engine, grants = self.engine, self.grants
        variables = {**_ALWAYS, **call.variables, **grants.variables}
        words = [word for name in _PROXIES for word in ("-u", name)] + ["--"]
        words += [f"{name}={value}" for name, value in variables.items()]
        script = f"{RECORD_ON_EXIT}; {_WRAPPER}" if grants.limits.caps else _WRAPPER
        return Job(
            self.image.id,
            ["sh", "-c", script, "sh", *words, *command],
            call.time_limit,
            user=_user(engine, grants, self.gpus),
            gpus=self.gpus,
            variables=dict.fromkeys(_PROXIES, ""),
            folder=self.folder,
            network=("bridge" if engine.has_bridge else "host") if grants.network else "none",
            shared_memory=engine.shared_memory,
            volumes=grants.volumes,
            confined=True,
            limits=grants.limits,
        )


def prepare(
    engine: Engine,
    image: Image,
    files: Mapping[str, bytes | Path],
    executable: Collection[str],
    grants: SandboxPermissions,
    progress: Progress,
) -> Sandbox:
    _require_caps(engine, image, grants.limits)
    place, selection = ImageRuntime(engine, image), grants.selection
    machines = [] if selection.is_none else place.machines(selection)
    access = place.access(selection, machines) if machines else None
    gpus = access.request if access else None
    if access and not gpus:
        progress.note(f"The command gets no GPU. {access.refusal}")
    # Files are copied in through the mounts, where they would overwrite the user's own.
    mounts = grants.mount_points
    if hidden := {n for n in files for m in mounts if PurePosixPath(WORK, n).is_relative_to(m)}:
        progress.note(
            f"-v hides {format_count(len(hidden), 'included file')}, such as {min(hidden)}."
        )
        files = {name: content for name, content in files.items() if name not in hidden}
    owner = _user(engine, grants, gpus)
    folder = partial(_add_working_folder, files, set(executable), owner)
    return Sandbox(engine, image, grants, gpus, (*machines,) if gpus else (), folder)


def _require_caps(engine: Engine, image: Image, limits: Limits) -> None:
    """Refuse to run a command on an engine that would not hold it to the caps."""
    if not limits.caps:
        return
    try:
        missing = engine.unenforced_caps(image.id, limits)
        reason = ""
    except StartError as error:
        # A rootless engine without a cgroup of its own refuses any container that has a cap.
        missing, reason = list(limits.caps), f" {error.message}"
    if missing:
        asked = ", ".join(map(limits.flag, missing))
        lifted = " ".join(f"--{cap} 0" for cap in missing)
        raise UnavailableError(
            f"The engine ({engine.name}) cannot enforce {asked}, so nothing was run.{reason}",
            "Use an engine that runs as root, or a rootless one with delegated cgroup v2 "
            f"controllers. If you trust the bundle, run it without those caps: {lifted}",
        )


def _user(engine: Engine, grants: SandboxPermissions, gpus: GpuRequest | None) -> str:
    """Nobody, unless it must reach what only this user may."""
    return engine.own_user if grants.volumes or (gpus and engine.rootless) else f"{_UID}:{_UID}"


def _add_working_folder(
    files: Mapping[str, bytes | Path], executable: set[str], owner: str, archive: tarfile.TarFile
) -> None:
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."}
    uid, gid = map(int, owner.split(":"))
    for name in sorted({*folders, *files}):
        header = tarfile.TarInfo(f"{WORK[1:]}/{name}")
        header.uid, header.gid, header.mtime = uid, gid, int(time.time())
        header.type = tarfile.DIRTYPE if name in folders else tarfile.REGTYPE
        header.mode = 0o755 if name in folders or name in executable else 0o644
        header.size = size_of(files.get(name, b""))
        with opened(files.get(name, b"")) as content:
            archive.addfile(header, content)


Grants = SandboxPermissions  # ALIAS
