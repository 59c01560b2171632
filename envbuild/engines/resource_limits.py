"""Caps on a container's memory, CPU and processes, and telling whether one was hit.

Engines drop a cap that they cannot enforce with at most a warning, and report neither a refused
process nor CPU throttling. So both are read from the container's own cgroup, version 1 or 2.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

Cap = Literal["memory", "cpus", "pids-limit"]
"""Named as Docker's flags are."""

COUNTERS_FILE = "/.envbuild-cgroup"

_CPU_PERIOD = 100_000
_MIN_DEFAULT_PIDS = 4096
_PIDS_PER_CPU = 64
# Almost any run has short bursts throttled. The cap counts as hit above this share of its time.
_THROTTLED_SHARE = 0.1

# Only shell builtins: no process can be started once the cap on them is reached.
PRINT_CGROUP = """{
while IFS=: read -r number _ path; do [ "$number" = 0 ] && own=$path; done </proc/self/cgroup
for file in "$own/memory.max" "$own/memory.events" "$own/cpu.max" "$own/cpu.stat" \
    "$own/pids.max" "$own/pids.events" memory/memory.limit_in_bytes memory/memory.oom_control \
    cpu/cpu.cfs_quota_us cpu/cpu.stat pids/pids.max pids/pids.events; do
  [ -r "/sys/fs/cgroup/$file" ] || continue
  while read -r line; do echo "${file##*/} $line"; done <"/sys/fs/cgroup/$file"
done
}"""
"""A script that prints each line of the cgroup's files, after the file's name."""

RECORD_ON_EXIT = f"print_cgroup() {PRINT_CGROUP}; trap 'print_cgroup >{COUNTERS_FILE}' EXIT"
"""How the shell that is a capped job's first process must begin."""


class Limits(Struct, frozen=True):
    """Zero means no cap, as in Docker."""

    memory: int = 0
    """In bytes, with no swap on top."""
    cpus: float = 0
    pids_limit: int = 0
    """Processes and threads together."""

    @classmethod
    def defaults(cls, engine_info: Mapping[str, Any]) -> "Limits":
        """Half of the memory and three quarters of the CPUs of the engine's machine."""
        cpus = int(engine_info["NCPU"])
        pids = max(_MIN_DEFAULT_PIDS, cpus * _PIDS_PER_CPU)
        return cls(int(engine_info["MemTotal"]) // 2, cpus * 0.75, pids)

    @property
    def caps(self) -> dict[Cap, int]:
        """Those that are set, in the kernel's units."""
        values: dict[Cap, int] = {
            "memory": self.memory,
            "cpus": round(self.cpus * _CPU_PERIOD),
            "pids-limit": self.pids_limit,
        }
        return {cap: value for cap, value in values.items() if value}

    def flag(self, cap: Cap) -> str:
        """The flag that sets this cap to its present value."""
        values = {
            "memory": f"{self.memory // 2**20}m",
            "cpus": f"{self.cpus:g}",
            "pids-limit": str(self.pids_limit),
        }
        return f"--{cap} {values[cap]}"

    def host_config(self) -> dict[str, int]:
        """Arguments of the SDK's ``create_host_config``."""
        config: dict[str, int] = {}
        if self.memory:
            config |= {"mem_limit": self.memory, "memswap_limit": self.memory}
        if self.cpus:
            config |= {"cpu_period": _CPU_PERIOD, "cpu_quota": self.caps["cpus"]}
        if self.pids_limit:
            config["pids_limit"] = self.pids_limit
        return config

    def not_enforced(self, host_config: Mapping[str, Any], cgroup: str) -> list[Cap]:
        """The caps that the engine has dropped, or that the container's cgroup lacks.

        ``host_config`` is from inspecting a container, and ``cgroup`` is what ``PRINT_CGROUP``
        printed in it. The first cannot be forged by an image, and the second is what really holds.
        """
        places = {
            "memory": ("Memory", r"memory\.(?:max|limit_in_bytes)"),
            "cpus": ("CpuQuota", r"cpu\.(?:max|cfs_quota_us)"),
            "pids-limit": ("PidsLimit", r"pids\.max"),
        }
        missing = []
        for cap, wanted in self.caps.items():
            field, file = places[cap]
            # The kernel rounds memory down to whole pages.
            if host_config.get(field) != wanted or not 0 < _number(cgroup, file) <= wanted:
                missing.append(cap)
        return missing

    def hit(self, cgroup: str, seconds: float, *, oom_killed: bool) -> list[Cap]:
        """The caps that a run of so many seconds has reached, from ``PRINT_CGROUP`` at its end."""
        throttled = _number(cgroup, r"cpu\.stat throttled_usec") / 1e6
        throttled += _number(cgroup, r"cpu\.stat throttled_time") / 1e9
        reached = {
            "memory": oom_killed or _number(cgroup, r"memory\.(?:events|oom_control) oom_kill") > 0,
            "cpus": throttled > seconds * _THROTTLED_SHARE,
            "pids-limit": _number(cgroup, r"pids\.events max") > 0,
        }
        return [cap for cap in self.caps if reached[cap]]


def _number(cgroup: str, name: str) -> int:
    """The number after this name, or 0 where there is none."""
    found = re.search(rf"^{name} ([0-9]{{1,30}})\b", cgroup, re.MULTILINE)
    return int(found[1]) if found else 0
