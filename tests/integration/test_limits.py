"""``replay`` and ``bisect`` cap memory, CPU and processes, and give no verdict if one is hit."""

import sys
from dataclasses import replace

import pytest

from tests.support.marks import large

# Each action takes a bounded amount, so that it is harmless without a cap too.
SCRIPT = """
import os, pathlib, subprocess, sys, threading, time
import ebtest_hungry
action = os.environ.get("ACTION")
if action == "show":
    for name in ("pids.max", "pids/pids.max"):
        if (path := pathlib.Path("/sys/fs/cgroup", name)).exists():
            print(path.read_text())
if action == "memory" or ebtest_hungry.HUNGRY:
    subprocess.run([sys.executable, "-c", "b'x' * 200 * 2**20"])
if action in ("threads", "threads and hang"):
    try:
        for _ in range(40):
            threading.Thread(target=time.sleep, args=[60], daemon=True).start()
    except RuntimeError:
        time.sleep(60 * (action != "threads"))
while action == "spin":
    pass
if ebtest_hungry.BROKEN:
    raise ValueError("the bug")
"""
DROP_THE_CAPS = """
from envbuild.cli.app import main
from envbuild.engines.resource_limits import ResourceLimits
ResourceLimits.host_config = lambda self: {}
main()
"""
FAIL_TO_COPY = """
from envbuild.cli.app import main
from envbuild.engines.container_job import ContainerJob
archives = ContainerJob.input_archives
ContainerJob.input_archives = lambda job: [b"junk" * 999] if job.limits.active else archives(job)
main()
"""

on_both_engines = pytest.mark.parametrize(
    "user", ["docker", pytest.param("embedded", marks=large)], indirect=True
)


@pytest.fixture(scope="module")
def releases(index):
    """The bug is in 3.0, and 2.0 needs much memory."""
    for version in ("1.0", "2.0", "3.0"):
        code = f"HUNGRY, BROKEN = {version == '2.0'}, {version == '3.0'}"
        index.add("ebtest-hungry", version, code=code)
    return ("--extra-index-url", index.url)


@pytest.fixture(scope="module")
def recipient(user, small, releases, tmp_path_factory):
    user = replace(user, folder=tmp_path_factory.mktemp("capped"))
    (user.folder / "bug.py").write_text(SCRIPT)
    user("repro", *small, "ebtest-hungry", "-o", "bug.tgz", "--", "python", "bug.py")
    return user


@on_both_engines
def test_a_replay_has_caps_by_default(recipient):
    replayed = recipient.json("replay", "bug.tgz", "-e", "ACTION=show")
    limits = replayed["limits"]
    assert replayed["output"].split()[0] == str(limits["pids_limit"])
    assert (limits["memory"] > 0, limits["cpus"] > 0, replayed["reproduced"]) == (True,) * 3


@pytest.mark.parametrize(
    ("action", "flags", "cap"),
    [
        ("memory", ("--memory", "100m"), "memory"),
        ("threads", ("--pids-limit", "20"), "pids-limit"),
        pytest.param(
            "threads and hang",
            ("--pids-limit", "20", "--time-limit", "5"),
            "pids-limit",
            marks=large,
        ),
        pytest.param("spin", ("--cpus", "0.05", "--time-limit", "2"), "cpus", marks=large),
    ],
)
@on_both_engines
def test_a_run_that_hit_a_cap_gets_no_verdict(recipient, action, flags, cap):
    # The first two end with the very error that the sender had.
    replayed = recipient.json("replay", "bug.tgz", "-e", f"ACTION={action}", *flags, code=3)
    assert (replayed["reproduced"], replayed["inconclusive"]) == (False, True)
    assert replayed["limits_hit"] == [cap]
    assert " ".join(flags[:2]) in replayed["warnings"][0]


@pytest.mark.parametrize("user", ["docker"], indirect=True)
@large
def test_a_container_without_its_caps_runs_nothing_unless_they_are_lifted(recipient):
    careless = replace(recipient, program=(sys.executable, "-c", DROP_THE_CAPS))
    error = careless.json("replay", "bug.tgz", "--cpus", "0", code=3)["error"]
    assert "cannot enforce --memory" in error["message"]
    assert error["hint"].endswith("--memory 0 --pids-limit 0")
    careless("replay", "bug.tgz", "--cpus", "0", "--memory", "0", "--pids-limit", "-1")


@pytest.mark.parametrize("user", ["docker"], indirect=True)
def test_the_caps_are_not_blamed_for_another_failure_to_start(recipient):
    unlucky = replace(recipient, program=(sys.executable, "-c", FAIL_TO_COPY))
    error = unlucky.json("replay", "bug.tgz", code=3)["error"]
    assert error["message"].startswith("The container did not start")
    assert "--memory" not in str(error)


@pytest.mark.parametrize("user", ["docker"], indirect=True)
@pytest.mark.parametrize("good", ["2.0", "1.0"])
@large
def test_bisect_does_not_judge_a_release_that_hit_a_cap(recipient, releases, good):
    flags = ("--package", "ebtest-hungry", "--good", good, "--bad", "3.0", "--memory", "100m")
    found = recipient.json("bisect", "bug.tgz", *flags, *releases, code=3 if good == "2.0" else 0)
    if good == "2.0":
        assert "memory limit" in found["error"]["hint"]
    else:
        assert [trial["version"] for trial in found["untested"]] == ["2.0"]
