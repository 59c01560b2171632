"""A command to run in a temporary container, and the results of running it."""

import io
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from docker.types import LogConfig, Mount

from envbuild.engines.gpu.gpu_request import GpuRequest
from envbuild.engines.mounts import Volume, safe_path, volume_argument
from envbuild.engines.resource_limits import COUNTERS_FILE, LimitName, ResourceLimits
from envbuild.util.scratch_folders import scratch_folder

WORK_DIR = "/work"
"""The working directory in a container, where the user's folder appears."""


@dataclass(frozen=True)
class ContainerJob:
    """A command, the image to run it in, and the settings of its container."""

    image: str
    command: Sequence[str]
    time_limit: float
    """How long the command may run, in seconds."""
    user: str | None = None
    gpus: GpuRequest | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Files to put in the container before it starts, by absolute path."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Environment variables to set in addition to the image's own."""
    folder: Path | bytes | Callable[[tarfile.TarFile], None] | None = None
    """What to put in ``WORK_DIR``: a folder to mount, or a tar archive to unpack.

    An archive is given as bytes, or as a function that adds members to an open ``TarFile``. It is
    unpacked at the container's root, so its members' paths must start with ``work/``.
    """
    network: str = "none"
    shared_memory: int = 2**30
    volumes: Sequence[Volume] = ()
    confined: bool = False
    """Whether to drop all capabilities and forbid new privileges, for untrusted code."""
    limits: ResourceLimits = field(default_factory=ResourceLimits)

    def host_config(self, cleanup: ExitStack, unsafe_characters: str) -> dict[str, Any]:
        """Return the arguments for the Docker SDK's ``create_host_config``.

        A path that contains any of ``unsafe_characters`` is mounted through a temporary symbolic
        link. Closing ``cleanup`` removes these links.
        """
        config = self.gpus.host_config() if self.gpus else {}
        if isinstance(self.folder, Path):
            work_mount = Mount(WORK_DIR, str(self.folder), "bind")
            config["mounts"] = [*config.get("mounts", ()), work_mount]
        for mount in config.get("mounts", ()):
            source = cleanup.enter_context(safe_path(Path(mount["Source"]), unsafe_characters))
            mount["Source"] = str(source)
        if isinstance(self.folder, Path) or self.volumes:
            config["binds"] = [cleanup.enter_context(volume_argument(v)) for v in self.volumes]
            # SELinux would hide the folder, and envbuild must not relabel the user's files.
            config["security_opt"] = ["label=disable"]
        if self.confined:
            config["security_opt"] = [*config.get("security_opt", ()), "no-new-privileges"]
            config["cap_drop"] = ["ALL"]
        config |= self.limits.host_config()
        # Only the end of a user's output is read, and the rest must not fill the disk.
        log_limits = {} if self.folder is None else {"max-size": "8m", "max-file": "2"}
        return config | {
            "network_mode": self.network,
            "shm_size": self.shared_memory,
            "log_config": LogConfig(type="json-file", config=log_limits),
        }

    def input_archives(self) -> Iterator[IO[bytes]]:
        """Yield the tar archives to unpack at the container's root before it starts."""
        if isinstance(self.folder, bytes):
            yield _without_padding(io.BytesIO(self.folder))
        elif callable(self.folder):
            with scratch_folder() as scratch, (scratch / "folder.tar").open("w+b") as file:
                with tarfile.open(fileobj=file, mode="w") as archive:
                    self.folder(archive)
                yield _without_padding(file)
        files = dict(self.files)
        if self.gpus:
            files |= self.gpus.copied_files
        if self.limits.active:
            files[COUNTERS_FILE] = b""
        if files:
            yield archive_files(files)


class TailSize(NamedTuple):
    """How much of the end of a container's output to keep."""

    lines: int
    size: int
    """The most bytes to keep."""


@dataclass(frozen=True)
class ContainerResult:
    """The exit code and the whole output of a job."""

    exit_code: int
    stdout: str
    stderr: str


class LimitedRunResult(NamedTuple):
    """The result of a job that ran under resource limits."""

    exit_code: int | None
    """The command's exit code, or None if the job timed out."""
    tail: str
    limits_reached: Sequence[LimitName]


def archive_files(files: Mapping[str, bytes]) -> IO[bytes]:
    """Return a tar archive of files, given by absolute path, to unpack at a container's root."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path.lstrip("/"))
            member.size = len(content)
            # The job writes its counters as whichever user it runs as.
            member.mode = 0o666 if path == COUNTERS_FILE else 0o644
            archive.addfile(member, io.BytesIO(content))
    return _without_padding(buffer)


def _without_padding(file: IO[bytes]) -> IO[bytes]:
    """Cut a tar archive off after its end marker, and rewind it.

    Python pads an archive to a multiple of 10 kB. Podman 5 unpacks it in a child process that exits
    at the end marker, and fails with "broken pipe" if it still has padding to send to that child.
    """
    file.seek(0)
    with tarfile.open(fileobj=file, mode="r:") as archive:
        archive.getmembers()
        file.truncate(archive.offset + 2 * tarfile.BLOCKSIZE)
    file.seek(0)
    return file
