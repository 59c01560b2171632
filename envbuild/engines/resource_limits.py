"""Limit a container's memory, CPUs and processes, and find out which limits a run reached.

The engine does not report this reliably. It ignores a limit that it cannot enforce, with at most a
warning, and it does not report that the CPU was throttled or that a process could not start. So
envbuild reads the container's cgroup files (v1 or v2).
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

LimitName = Literal["memory", "cpus", "pids-limit"]
"""The name of a limit, which is also the name of Docker's flag for it."""

COUNTERS_FILE = "/.envbuild-cgroup"
"""The file in a container where the ``RECORD_ON_EXIT`` script saves the cgroup's counters."""

_CPU_PERIOD = 100_000
_MIN_DEFAULT_PIDS = 4096
_PIDS_PER_CPU = 64
# Almost any run is throttled briefly. The limit counts as reached above this share of its time.
_THROTTLED_SHARE = 0.1

# This uses only shell builtins, since no process can start once the process limit is reached.
PRINT_CGROUP = """{
while IFS=: read -r number _ path; do [ "$number" = 0 ] && own=$path; done </proc/self/cgroup
for file in "$own/memory.max" "$own/memory.events" "$own/cpu.max" "$own/cpu.stat" \
    "$own/pids.max" "$own/pids.events" memory/memory.limit_in_bytes memory/memory.oom_control \
    cpu/cpu.cfs_quota_us cpu/cpu.stat pids/pids.max pids/pids.events; do
  [ -r "/sys/fs/cgroup/$file" ] || continue
  while read -r line; do echo "${file##*/} $line"; done <"/sys/fs/cgroup/$file"
done
}"""
"""A shell script that prints the container's cgroup files, as in ``pids.max 4096``."""

RECORD_ON_EXIT = f"print_cgroup() {PRINT_CGROUP}; trap 'print_cgroup >{COUNTERS_FILE}' EXIT"
"""Shell code for the start of a script. It saves the cgroup's counters when the script ends."""


class ResourceLimits(Struct, frozen=True):
    """Limits on what a container may use. As in Docker, zero means no limit."""

    memory: int = 0
    """The memory limit in bytes. The container gets no additional swap."""
    cpus: float = 0
    pids_limit: int = 0
    """The maximum number of processes and threads together."""

    @classmethod
    def defaults(cls, engine_info: Mapping[str, Any]) -> "ResourceLimits":
        """Return the default limits for the machine that ``docker info`` describes.

        These are half of its memory, three quarters of its CPUs, and at least 4096 processes.
        """
        cpus = int(engine_info["NCPU"])
        pids = max(_MIN_DEFAULT_PIDS, cpus * _PIDS_PER_CPU)
        return cls(int(engine_info["MemTotal"]) // 2, cpus * 0.75, pids)

    @property
    def active(self) -> dict[LimitName, int]:
        """The limits that are not zero, in the units that the cgroup files use."""
        values: dict[LimitName, int] = {
            "memory": self.memory,
            "cpus": round(self.cpus * _CPU_PERIOD),
            "pids-limit": self.pids_limit,
        }
        return {name: value for name, value in values.items() if value}

    def format_flag(self, name: LimitName) -> str:
        """Return the command-line flag that sets one limit to its current value."""
        values = {
            "memory": f"{self.memory // 2**20}m",
            "cpus": f"{self.cpus:g}",
            "pids-limit": str(self.pids_limit),
        }
        return f"--{name} {values[name]}"

    def host_config(self) -> dict[str, int]:
        """Return the arguments for the Docker SDK's ``create_host_config``."""
        config: dict[str, int] = {}
        if self.memory:
            config |= {"mem_limit": self.memory, "memswap_limit": self.memory}
        if self.cpus:
            config |= {"cpu_period": _CPU_PERIOD, "cpu_quota": self.active["cpus"]}
        if self.pids_limit:
            config["pids_limit"] = self.pids_limit
        return config

    def find_unenforced(self, host_config: Mapping[str, Any], cgroup: str) -> list[LimitName]:
        """Return the limits that were requested but are not in effect in a container.

        ``host_config`` comes from inspecting the container, and ``cgroup`` is the output of
        ``PRINT_CGROUP`` in it. A limit must appear in both, because only ``cgroup`` shows what the
        kernel enforces, but a malicious image could forge that output.
        """
        locations = {
            "memory": ("Memory", r"memory\.(?:max|limit_in_bytes)"),
            "cpus": ("CpuQuota", r"cpu\.(?:max|cfs_quota_us)"),
            "pids-limit": ("PidsLimit", r"pids\.max"),
        }
        unenforced = []
        for name, value in self.active.items():
            config_key, cgroup_file = locations[name]
            engine_accepted = host_config.get(config_key) == value
            # The kernel rounds memory down to whole pages.
            kernel_enforces = 0 < _read_counter(cgroup, cgroup_file) <= value
            if not (engine_accepted and kernel_enforces):
                unenforced.append(name)
        return unenforced

    def find_reached(self, cgroup: str, seconds: float, *, oom_killed: bool) -> list[LimitName]:
        """Return the limits that a finished run reached.

        ``cgroup`` is the output of ``PRINT_CGROUP`` at the end of the run, and ``seconds`` is the
        run's duration. ``oom_killed`` is whether the engine reported an out-of-memory kill.
        """
        # cgroup v2 counts microseconds, and v1 counts nanoseconds.
        throttled_seconds = _read_counter(cgroup, r"cpu\.stat throttled_usec") / 1e6
        throttled_seconds += _read_counter(cgroup, r"cpu\.stat throttled_time") / 1e9
        oom_kills = _read_counter(cgroup, r"memory\.(?:events|oom_control) oom_kill")
        reached = {
            "memory": oom_killed or oom_kills > 0,
            "cpus": throttled_seconds > seconds * _THROTTLED_SHARE,
            "pids-limit": _read_counter(cgroup, r"pids\.events max") > 0,
        }
        return [name for name in self.active if reached[name]]


def _read_counter(cgroup: str, name_pattern: str) -> int:
    """Return the number that follows a name in the output of ``PRINT_CGROUP``, or else 0."""
    match = re.search(rf"^{name_pattern} ([0-9]{{1,30}})\b", cgroup, re.MULTILINE)
    return int(match[1]) if match else 0
