"""Run a bundle's command in an isolated container.

The container can use the GPUs. It has no network and no host files unless the user allows them.
``repro`` uses the same sandbox, so that the command behaves as it will in a replay. Memory, CPU and
processes are limited only when a bundle is replayed, because ``repro`` runs the user's own command.
"""

import re
import tarfile
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from envbuild.bundles.archive import content_size, open_content
from envbuild.bundles.failure import TRUNCATION_NOTICE, summarize_result
from envbuild.bundles.layout import list_parent_folders
from envbuild.bundles.record import CommandResult, RecordedCommand
from envbuild.certification.reports.safe_text import format_count
from envbuild.engines.container_job import WORK_DIR, ContainerJob, TailSize
from envbuild.engines.containers import ContainerStartError
from envbuild.engines.engine import Engine
from envbuild.engines.gpu.gpu_request import GpuRequest
from envbuild.engines.images import Image
from envbuild.engines.mounts import Volume
from envbuild.engines.resource_limits import RECORD_ON_EXIT, LimitName, ResourceLimits
from envbuild.model.target import Machine
from envbuild.nvidia.host.gpu_selection import GpuSelection
from envbuild.pipeline import Session
from envbuild.util.errors import UnavailableError
from envbuild.util.file_writing import FileContent
from envbuild.util.progress import Progress
from envbuild.verification.runtime import ImageRuntime

_OUTPUT_TAIL = TailSize(lines=5000, size=256_000)
_UNPRIVILEGED_USER = "54321:54321"
# The command runs as a child of sh, because a container's first process ignores most signals. Its
# variables are set with env and not on the container, because the engine's hooks read the
# container's variables on the host.
_WRAPPER_SCRIPT = 'exec 2>&1; env "$@"; exit $?'
_BLAMES_LIMITS = re.compile(r"cgroup|memory|cpu|pids|\bOOM", re.IGNORECASE)
_DEFAULT_VARIABLES = {"PYTHONUNBUFFERED": "1"}
# Podman would pass these into the container, with any password in them.
_LOWERCASE_PROXY_VARIABLES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
_PROXY_VARIABLES = (*_LOWERCASE_PROXY_VARIABLES, *map(str.upper, _LOWERCASE_PROXY_VARIABLES))


@dataclass(frozen=True)
class SandboxPermissions:
    """The GPUs, network access, mounts, variables and resource limits for a bundle's command."""

    selection: GpuSelection = field(default_factory=GpuSelection)
    """Which of this machine's GPUs the command may use."""
    network: bool = False
    volumes: Sequence[Volume] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    limits: ResourceLimits = field(default_factory=ResourceLimits)

    @property
    def mount_points(self) -> list[str]:
        """The paths of the volumes in the container."""
        return [volume.target for volume in self.volumes]


class CommandRun(NamedTuple):
    """A command's result, the end of its output, and the resource limits that it hit."""

    result: CommandResult
    output: str
    limits_hit: Sequence[LimitName]

    @property
    def is_inconclusive(self) -> bool:
        """Whether hitting a resource limit may have changed how the command ended.

        The CPU limit only slows a command down, so it counts only if the command timed out.
        """
        return any(name != "cpus" or self.result.timed_out for name in self.limits_hit)


@dataclass(frozen=True)
class Sandbox:
    """Runs commands in isolated containers of one image. Create it with :func:`create_sandbox`."""

    engine: Engine
    image: Image
    permissions: SandboxPermissions
    gpu_request: GpuRequest | None
    gpus: tuple[Machine, ...]
    """The GPUs that are available inside the container."""
    user: str
    """The ``uid:gid`` that runs the command and owns the files."""
    files: Mapping[str, FileContent]
    executable: Collection[str]

    def run_command(self, call: RecordedCommand, progress: Progress) -> CommandRun:
        """Run a command in a new container, and return how it ended."""
        progress.step("Running the command")
        job = self._create_container_job(call, call.command)
        exit_code, output, limits_hit = self.engine.run_with_limits(job, _OUTPUT_TAIL, progress)
        if len(output.encode()) >= _OUTPUT_TAIL.size or output.count("\n") >= _OUTPUT_TAIL.lines:
            # The first word may be the second half of a secret, which redaction cannot recognise.
            rest = re.sub(r"^\S{0,500}\s?", "", output)
            output = f"{TRUNCATION_NOTICE}\n{rest}"
        return CommandRun(summarize_result(exit_code, output), output, limits_hit)

    def open_shell(self, call: RecordedCommand, *, terminal: bool) -> int:
        """Open a shell in a new container, and return the shell's exit code.

        The shell gets the environment variables of ``call``. ``terminal`` attaches a terminal to
        it.
        """
        job = self._create_container_job(call, ["bash"])
        return self.engine.run_attached(job, terminal=terminal)

    def _create_container_job(self, call: RecordedCommand, command: Sequence[str]) -> ContainerJob:
        permissions = self.permissions
        env_arguments = []
        for name in _PROXY_VARIABLES:
            env_arguments += ["-u", name]
        env_arguments.append("--")
        variables = {**_DEFAULT_VARIABLES, **call.variables, **permissions.variables}
        env_arguments += [f"{name}={value}" for name, value in variables.items()]
        script = _WRAPPER_SCRIPT
        if permissions.limits.active:
            script = f"{RECORD_ON_EXIT}; {script}"
        network = "none"
        if permissions.network:
            network = "bridge" if self.engine.has_bridge else "host"
        return ContainerJob(
            self.image.id,
            ["sh", "-c", script, "sh", *env_arguments, *command],
            call.time_limit,
            user=self.user,
            gpus=self.gpu_request,
            variables=dict.fromkeys(_PROXY_VARIABLES, ""),
            folder=self._write_working_folder,
            network=network,
            shared_memory=self.engine.shared_memory,
            volumes=permissions.volumes,
            confined=True,
            limits=permissions.limits,
        )

    def _write_working_folder(self, archive: tarfile.TarFile) -> None:
        """Add the bundle's files to the tar stream that the engine copies into the container."""
        folders = list_parent_folders(self.files) - {"."}
        uid, gid = map(int, self.user.split(":"))
        for name in sorted({*folders, *self.files}):
            content = self.files.get(name, b"")
            header = tarfile.TarInfo(f"{WORK_DIR[1:]}/{name}")
            header.uid, header.gid = uid, gid
            header.mtime = int(time.time())
            header.type = tarfile.DIRTYPE if name in folders else tarfile.REGTYPE
            header.mode = 0o755 if name in folders or name in self.executable else 0o644
            header.size = content_size(content)
            with open_content(content) as file:
                archive.addfile(header, file)


def create_sandbox(
    session: Session,
    image: Image,
    files: Mapping[str, FileContent],
    executable: Collection[str],
    permissions: SandboxPermissions,
) -> Sandbox:
    """Return a sandbox that runs commands in an image, with ``files`` in their working folder.

    ``executable`` names the files that get execute permission. Raise an error if the engine cannot
    enforce the resource limits in ``permissions``.
    """
    engine = session.require_engine()
    _check_limits_are_enforced(engine, image, permissions.limits)

    runtime = ImageRuntime(engine, image)
    selection = permissions.selection
    gpus = [] if selection.is_none else runtime.list_gpus(selection, session.matrix)
    access = runtime.request_gpus(selection, gpus, session.matrix) if gpus else None
    gpu_request = access.request if access else None
    if access and not gpu_request:
        session.progress.note(f"The command gets no GPU. {access.refusal}")

    # A file below a mount point would be copied through the mount, over the user's own file.
    hidden = set()
    for name in files:
        if any(
            PurePosixPath(WORK_DIR, name).is_relative_to(path) for path in permissions.mount_points
        ):
            hidden.add(name)
    if hidden:
        count = format_count(len(hidden), "included file")
        session.progress.note(f"-v hides {count}, such as {min(hidden)}.")
        files = {name: content for name, content in files.items() if name not in hidden}

    # Only the user's own id can use their mounted folders, or GPUs in a rootless engine.
    needs_own_user = permissions.volumes or (gpu_request and engine.rootless)
    user = engine.own_user if needs_own_user or engine.has_single_id else _UNPRIVILEGED_USER
    usable_gpus = tuple(gpus) if gpu_request else ()
    return Sandbox(
        engine, image, permissions, gpu_request, usable_gpus, user, files, set(executable)
    )


def _check_limits_are_enforced(engine: Engine, image: Image, limits: ResourceLimits) -> None:
    if not limits.active:
        return
    reason = ""
    try:
        unenforced = engine.find_unenforced_limits(image.id, limits)
    except ContainerStartError as error:
        # A rootless engine without its own cgroup refuses to start any container with a limit.
        if not _BLAMES_LIMITS.search(error.message):
            raise
        unenforced = list(limits.active)
        reason = f" {error.message}"
    if unenforced:
        flags = ", ".join(map(limits.format_flag, unenforced))
        flags_to_remove_limits = " ".join(f"--{name} 0" for name in unenforced)
        raise UnavailableError(
            f"The engine ({engine.name}) cannot enforce {flags}, so nothing was run.{reason}",
            "Use an engine that runs as root, or a rootless one with delegated cgroup v2 "
            "controllers. If you trust the bundle, run it without those limits: "
            f"{flags_to_remove_limits}",
        )
