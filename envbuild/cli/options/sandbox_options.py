"""The options for the container in which ``repro``, ``replay`` and ``bisect`` run a command."""

import os
import posixpath
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from envbuild.util.errors import BadInputError, quoted

if TYPE_CHECKING:
    from envbuild.bundles.sandbox import SandboxPermissions
    from envbuild.engines.mounts import Volume

_PANEL = "The command's container"

# The smallest limits that Docker accepts, and the largest that Linux does.
_MIN_MEMORY, _MAX_MEMORY = 6 * 2**20, 2**62
_MIN_CPUS, _MAX_CPUS = 0.01, 8192
_MAX_PIDS = 2**22

_MEMORY_SIZE = re.compile(r"(?P<number>[0-9]{1,20}(?:\.[0-9]+)?) ?(?:(?P<unit>[kmgt])i?)?b?")


@dataclass(frozen=True)
class SandboxOptions:
    """The options for a bundle's command: network access, mounts, variables and time limit."""

    network: Annotated[
        bool,
        Option(
            "--network",
            help="Give the command network access. By default it has none.",
            rich_help_panel=_PANEL,
        ),
    ] = False
    volume: Annotated[
        list[str] | None,
        Option(
            "--volume",
            "-v",
            metavar="HOST:INSIDE",
            help="Mount a file or folder of this machine in the container. Add :ro to make it "
            "read-only. Repeatable.",
            rich_help_panel=_PANEL,
        ),
    ] = None
    env: Annotated[
        list[str] | None,
        Option(
            "--env",
            "-e",
            metavar="NAME=VALUE",
            help="Set an environment variable for the command. Repeatable.",
            rich_help_panel=_PANEL,
        ),
    ] = None
    time_limit: Annotated[
        float | None,
        Option(
            "--time-limit",
            metavar="SECONDS",
            help="Stop the command after this many seconds, and report that it hangs. Default: "
            "3600 for repro. For replay and bisect, the limit that is stored in the bundle.",
            rich_help_panel=_PANEL,
        ),
    ] = None

    def parse_permissions(self, gpus: str | None) -> "SandboxPermissions":
        """Return the GPUs, network access, mounts and variables that the command may use.

        ``gpus`` is the value of ``--gpus``.
        """
        from envbuild.bundles.sandbox import SandboxPermissions
        from envbuild.bundles.variables import parse_env_options
        from envbuild.nvidia.host.gpu_selection import GpuSelection

        volumes = [parse_volume(text) for text in self.volume or ()]
        variables = parse_env_options(self.env or ())
        return SandboxPermissions(GpuSelection.parse(gpus), self.network, volumes, variables)

    def parse_time_limit(self, default: float) -> float:
        """Validate and return ``--time-limit`` in seconds, or ``default`` if it is not given."""
        from envbuild.bundles.record import MAX_TIME_LIMIT

        seconds = default if self.time_limit is None else self.time_limit
        if not 0 < seconds <= MAX_TIME_LIMIT:
            raise BadInputError(
                f"--time-limit must be above 0 and at most {MAX_TIME_LIMIT} seconds."
            )
        return seconds


@dataclass(frozen=True)
class ResourceLimitOptions:
    """The options that limit the memory, CPUs and processes of a bundle's untrusted command."""

    memory: Annotated[
        str | None,
        Option(
            "--memory",
            "-m",
            metavar="SIZE",
            help="Memory limit for the command, like 8g, or 0 for no limit. Default: half of the "
            "machine's memory.",
            rich_help_panel=_PANEL,
        ),
    ] = None
    cpus: Annotated[
        float | None,
        Option(
            "--cpus",
            metavar="NUMBER",
            help="Number of CPUs that the command may use, like 1.5, or 0 for no limit. Default: "
            "three quarters of the machine's CPUs.",
            rich_help_panel=_PANEL,
        ),
    ] = None
    pids_limit: Annotated[
        int | None,
        Option(
            "--pids-limit",
            metavar="N",
            min=-1,
            max=_MAX_PIDS,
            help="Number of processes and threads that the command may have, or 0 for no limit. "
            "Default: 4096, or 64 for each CPU if that is more.",
            rich_help_panel=_PANEL,
        ),
    ] = None

    def parse_limits(self) -> dict[str, float]:
        """Return the limits that the user has set, keyed by their field in ``ResourceLimits``."""
        limits: dict[str, float] = {}
        if self.memory is not None:
            limits["memory"] = parse_memory_size(self.memory)
        if self.cpus is not None:
            if self.cpus != 0 and not _MIN_CPUS <= self.cpus <= _MAX_CPUS:
                raise BadInputError(
                    f"--cpus must be from {_MIN_CPUS} to {_MAX_CPUS}, or 0 for no limit."
                )
            limits["cpus"] = self.cpus
        if self.pids_limit is not None:
            # Docker also takes -1 for no limit.
            limits["pids_limit"] = max(self.pids_limit, 0)
        return limits


def parse_memory_size(text: str) -> int:
    """Parse ``--memory``, such as ``8g``, into bytes. As in Docker, units are powers of 1024."""
    match = _MEMORY_SIZE.fullmatch(text.strip().lower())
    if match:
        number = float(match["number"])
        size = int(number * 1024 ** "bkmgt".index(match["unit"] or "b"))
        if number == 0 or _MIN_MEMORY <= size <= _MAX_MEMORY:
            return size
    raise BadInputError(
        f"--memory {quoted(text)} is not a size of 6m or more.",
        "Write it like 512m or 8g, or 0 for no limit.",
    )


def parse_volume(text: str) -> "Volume":
    """Parse a value of ``--volume``: ``HOST:INSIDE``, optionally followed by ``:ro`` or ``:rw``."""
    from envbuild.engines.mounts import Volume

    source, _, rest = text.partition(":")
    mount_point, _, mode = rest.partition(":")
    if not source or not mount_point.startswith("/") or mode not in ("", "ro", "rw"):
        raise BadInputError(f"{quoted(text)} is not a mount.", "Write it like -v ./data:/data:ro")
    # Check the path here. An engine would create a missing folder, or treat a relative path as the
    # name of a volume.
    host_path = os.path.realpath(os.path.expanduser(source))
    if not os.path.exists(host_path):
        raise BadInputError(f"{source} does not exist, so it cannot be mounted.")
    return Volume(host_path, posixpath.normpath("/" + mount_point.lstrip("/")), mode or "rw")
