"""A command for a throwaway container, and what comes of it."""

import io
import os
import socket
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from docker.types import LogConfig, Mount

from envbuild.engines.gpu.gpu_access import GpuRequest
from envbuild.engines.mounts import Volume, plain_path, volume_argument
from envbuild.engines.resource_limits import COUNTERS_FILE, Cap, Limits
from envbuild.util import home

CONTAINER_LABEL = "io.envbuild.temporary"
OWNER_LABEL = "io.envbuild.owner"
WORK = "/work"


@dataclass(frozen=True)
class Job:
    image: str
    command: Sequence[str]
    time_limit: float
    user: str | None = None
    gpus: GpuRequest | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Put there before it starts, by absolute path."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Set on top of the image's own."""
    folder: Path | bytes | Callable[[tarfile.TarFile], None] | None = None
    """Its working folder: one to mount at ``WORK``, a tar archive that unpacks there, or a function
    that fills such an archive."""
    network: str = "none"
    shared_memory: int = 2**30
    volumes: Sequence[Volume] = ()
    confined: bool = False
    """For a stranger's code: no capability, and no way to gain one."""
    limits: Limits = field(default_factory=Limits)

    def host_config(self, links: ExitStack, special: str) -> dict[str, Any]:
        """Arguments of the SDK's ``create_host_config``.

        A mount whose path holds a ``special`` character goes through a link, which ``links`` keeps.
        """
        config = self.gpus.host_config() if self.gpus else {}
        if isinstance(self.folder, Path):
            config["mounts"] = [*config.get("mounts", ()), Mount(WORK, str(self.folder), "bind")]
        for mount in config.get("mounts", ()):
            mount["Source"] = str(links.enter_context(plain_path(Path(mount["Source"]), special)))
        if isinstance(self.folder, Path) or self.volumes:
            binds = [links.enter_context(volume_argument(volume)) for volume in self.volumes]
            # SELinux would hide the folder, and relabelling the user's files is not ours to do.
            config |= {"security_opt": ["label=disable"], "binds": binds}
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

    def archives(self) -> Iterator[bytes | IO[bytes]]:
        """What to unpack at the container's root."""
        if isinstance(self.folder, bytes):
            yield self.folder
        elif callable(self.folder):
            with home.scratch() as scratch, (scratch / "folder.tar").open("w+b") as file:
                with tarfile.open(fileobj=file, mode="w") as archive:
                    self.folder(archive)
                file.seek(0)
                yield file
        files = {**self.files, COUNTERS_FILE: b""} if self.limits.caps else self.files
        if files:
            buffer = io.BytesIO()
            with tarfile.open(fileobj=buffer, mode="w") as archive:
                for path, content in files.items():
                    member = tarfile.TarInfo(path.lstrip("/"))
                    member.size = len(content)
                    member.mode = 0o666 if path == COUNTERS_FILE else 0o644
                    archive.addfile(member, io.BytesIO(content))
            yield buffer.getvalue()


class Tail(NamedTuple):
    """How much of the end of an output to keep."""

    lines: int
    size: int


class CappedOutcome(NamedTuple):
    exit_code: int | None
    """None if its time ran out."""
    tail: str
    caps_hit: Sequence[Cap]


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    stdout: str
    stderr: str


def labels() -> dict[str, str]:
    return {CONTAINER_LABEL: "true", OWNER_LABEL: f"{os.getpid()}@{_process_table()}"}


def is_owner_running(labelled: Mapping[str, str]) -> bool | None:
    """Whether the envbuild that started a container still runs. None if it ran elsewhere."""
    pid, _, table = labelled.get(OWNER_LABEL, "").partition("@")
    if table != _process_table() or not pid.isdecimal():
        return None
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _process_table() -> str:
    """CI jobs may share an engine and a host's name, and each count processes from 1."""
    name = socket.gethostname()
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{name}/{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    return name


def follow(chunks: Iterator[bytes], on_line: Callable[[str], None]) -> str:
    lines: list[str] = []
    pending = b""
    for chunk in chunks:
        *complete, pending = (pending + chunk).split(b"\n")
        for line in complete:
            lines.append(line.decode(errors="replace"))
            on_line(lines[-1])
    return "\n".join([*lines, pending.decode(errors="replace")])
