"""The values of the resource limits, and reading them back from a v2 cgroup."""

import pytest

from envbuild.cli.options.sandbox_options import parse_memory_size
from envbuild.engines.resource_limits import ResourceLimits
from tests.support.bundles import SAMPLE

LIMITS = ResourceLimits(2**30, 1.5, 100)
ACCEPTED = {"Memory": 2**30, "CpuQuota": 150_000, "PidsLimit": 100}


def test_the_defaults_leave_memory_and_cpu_for_others():
    assert ResourceLimits.defaults({"MemTotal": 2**34, "NCPU": 8}) == ResourceLimits(2**33, 6, 4096)


@pytest.mark.parametrize(
    ("text", "size"), [("512m", 2**29), ("1.5G", 3 * 2**29), ("2GiB", 2**31), ("0", 0)]
)
def test_memory_is_read_as_docker_reads_it(text, size):
    assert parse_memory_size(text) == size


@pytest.mark.parametrize(
    "flag", ["--memory=8", "--memory=0.5", "--memory=-1g", "--cpus=nan", "--pids-limit=-2"]
)
def test_a_bad_limit_is_refused_before_an_engine_is_looked_for(cli, flag):
    reply = cli("replay", SAMPLE, flag)
    assert (reply.code, flag.partition("=")[0] in reply.err) == (2, True)


def test_a_limit_is_enforced_only_if_the_engine_and_the_cgroup_both_have_it():
    cgroup = f"memory.max {2**30}\ncpu.max 150000 100000\npids.max 100\n"
    assert LIMITS.find_unenforced(ACCEPTED, cgroup) == []
    assert LIMITS.find_unenforced(ACCEPTED | {"Memory": 0}, cgroup) == ["memory"]
    assert LIMITS.find_unenforced(ACCEPTED, cgroup.replace("150000", "max")) == ["cpus"]
    assert LIMITS.find_unenforced(ACCEPTED, "") == ["memory", "cpus", "pids-limit"]


@pytest.mark.parametrize(
    ("cgroup", "hit"),
    [
        ("memory.events max 7\nmemory.events oom_kill 0\ncpu.stat throttled_usec 90000", []),
        ("memory.events oom_kill 1", ["memory"]),
        ("cpu.stat throttled_usec 5000000", ["cpus"]),
        ("pids.events max 3", ["pids-limit"]),
    ],
)
def test_the_counters_tell_which_limit_was_reached(cgroup, hit):
    assert LIMITS.find_reached(cgroup, 10, oom_killed=False) == hit
