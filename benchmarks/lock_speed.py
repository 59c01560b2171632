"""Time a cold `envbuild lock` against a cold `uv pip compile`.

    python benchmarks/lock_speed.py [--rounds 3] [project] ["vllm --gpu L4" ...]

"project" stands for the packages in project.txt. Exits 1 if envbuild takes longer than 1.5 times
uv's time for those, or three times uv's time plus 20 s for a GPU package. Each run starts with
empty caches. uv solves the same requirements on the same indexes, for the Python that envbuild
chose.
"""

import argparse
import json
import os
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version
from uv import find_uv_bin

from envbuild.indexes.installer_environment import make_installer_environment
from envbuild.indexes.settings import Sources
from envbuild.locking.glibc import BASE_GLIBC
from envbuild.matrix.versions import assumed_python_release
from envbuild.model.platform import DEFAULT_PLATFORM

PROJECT_FILE = Path(__file__).with_name("project.txt")
PROJECT_FACTOR = 1.5
REQUESTS = ["project", "vllm --gpu L4", "sglang --gpu A100 --driver 550"]
FACTOR = 3
ALLOWANCE_SECONDS = 20


class Timing(NamedTuple):
    """One run of a command."""

    seconds: float
    cpu_seconds: float
    output: str


def time_command(
    command: list[str],
    environment: dict[str, str],
    folder: str,
    text: str,
    exit_codes: tuple[int, ...] = (0,),
) -> Timing:
    """Run a command in a folder, with ``text`` as its input. Exit if it gives another exit code."""

    def read_cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start, cpu_start = time.monotonic(), read_cpu_seconds()
    result = subprocess.run(
        command, input=text, env=environment, cwd=folder, capture_output=True, text=True
    )
    if result.returncode not in exit_codes:
        sys.exit(f"{shlex.join(command)} failed:\n{result.stdout}{result.stderr}")
    return Timing(time.monotonic() - start, read_cpu_seconds() - cpu_start, result.stdout)


def time_envbuild(arguments: list[str], *, may_refuse: bool = False) -> Timing:
    """Lock a request with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "envbuild", "lock", *arguments, "--json"]
        environment = {**os.environ, "ENVBUILD_HOME": f"{folder}/home"}
        return time_command(command, environment, folder, "", (0, 1, 2) if may_refuse else (0,))


def time_uv(requirements: str, python: str) -> Timing:
    """Solve the text of a requirements file with an empty cache."""
    platform = DEFAULT_PLATFORM.uv_python_platform(Version(BASE_GLIBC).minor)
    command = [find_uv_bin(), "pip", "compile", "-", "--generate-hashes", "--no-config"]
    command += [f"--python={sys.executable}", f"--python-version={assumed_python_release(python)}"]
    command += [f"--python-platform={platform}", "--index-strategy=unsafe-best-match"]
    environment = make_installer_environment(Sources.discover())
    with tempfile.TemporaryDirectory() as folder:
        return time_command([*command, "--cache-dir=cache"], environment, folder, requirements)


def compare_times(request: str, rounds: int) -> bool:
    """Print the median times for a request, and return whether envbuild is within the limit."""
    if request == "project":
        arguments = ["-r", str(PROJECT_FILE), "--gpu", "T4", "--driver", "580"]
        requirements, factor, allowance = PROJECT_FILE.read_text(), PROJECT_FACTOR, 0
    else:
        arguments = shlex.split(request)
        requirements, factor, allowance = arguments[0], FACTOR, ALLOWANCE_SECONDS
    ours, uvs = [], []
    for _ in range(rounds):
        ours.append(time_envbuild(arguments))
        stack = json.loads(ours[-1].output)["stack"]
        uvs.append(time_uv(requirements, stack["python"]))
    seconds = statistics.median(run.seconds for run in ours)
    uv_seconds = statistics.median(run.seconds for run in uvs)
    cpu_seconds = statistics.median(run.cpu_seconds for run in ours)
    uv_cpu_seconds = statistics.median(run.cpu_seconds for run in uvs)
    limit = factor * uv_seconds + allowance
    print(
        f"{request}: envbuild {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), "
        f"uv {uv_seconds:.1f} s ({uv_cpu_seconds:.1f} s of CPU), limit {limit:.1f} s, "
        f"ratio to uv {seconds / uv_seconds:.2f}",
        flush=True,
    )
    return seconds <= limit


def main() -> int:
    """Time each request, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("requests", nargs="*", help="a requirement, and envbuild's options for it")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    results = [compare_times(each, arguments.rounds) for each in arguments.requests or REQUESTS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
