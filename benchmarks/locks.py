"""Lock popular packages, each together with torch, and compare every version with uv's.

    python benchmarks/locks.py [--gpu T4] [--driver 580] [--python 3.12] [PACKAGE...]

Exits 1 if a lock fails, or if a version differs and envbuild's output does not say so.
The comparison is with ``uv pip compile`` on the same indexes, for the lock's Python and platform.
Unlike envbuild, uv runs the ``setup.py`` of sdists on this machine.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version
from uv import find_uv_bin

from envbuild.indexes.installer_environment import make_installer_environment
from envbuild.indexes.settings import Sources
from envbuild.locking.glibc import BASE_GLIBC
from envbuild.matrix.versions import assumed_python_release
from envbuild.model.platform import DEFAULT_PLATFORM

PACKAGES = Path(__file__).with_name("packages.txt")


class Comparison(NamedTuple):
    """The result for one package."""

    verdict: str
    versions_compared: int
    details: str


def lock_with_envbuild(package: str, options: list[str]) -> tuple[dict | None, str]:
    """Return the lock of torch and a package, or None if locking fails, and envbuild's output."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "envbuild", "render", "torch", package, *options]
        command += ["--upgrade", "-o", "context"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        output = " ".join((result.stdout + result.stderr).split())
        if result.returncode != 0:
            return None, output
        return json.loads(Path(folder, "context/envbuild.lock").read_text()), output


def lock_with_uv(package: str, python: str) -> dict[str, str] | None:
    """Return the versions that uv chooses for torch and a package, or None if it fails."""
    platform = DEFAULT_PLATFORM.uv_python_platform(Version(BASE_GLIBC).minor)
    command = [find_uv_bin(), "pip", "compile", "-", "--format=pylock.toml", "--no-config"]
    command += [f"--python={sys.executable}", f"--python-version={assumed_python_release(python)}"]
    command += [f"--python-platform={platform}", "--index-strategy=unsafe-best-match"]
    result = subprocess.run(
        command,
        input=f"torch\n{package}\n",
        env=make_installer_environment(Sources.discover()),
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        return None
    return {entry["name"]: entry["version"] for entry in tomllib.loads(result.stdout)["packages"]}


def compare_locks(package: str, options: list[str]) -> Comparison:
    """Lock a package with both tools, and check that envbuild's output names each difference."""
    lock, output = lock_with_envbuild(package, options)
    if lock is None:
        return Comparison("FAILED", 0, output[-300:])
    python = lock["stack"]["python"]
    versions = {file["name"]: file["version"] for file in lock["wheels"] + lock.get("sdists", [])}
    uv_versions = lock_with_uv(package, python)
    details = f"{versions.get(package)} on Python {python} with torch {versions['torch']}"
    if uv_versions is None:
        return Comparison("uv failed", 0, details)

    in_both = sorted(versions.keys() & uv_versions.keys())
    differing = [name for name in in_both if Version(versions[name]) != Version(uv_versions[name])]
    unexplained = []
    for name in differing:
        if not re.search(rf" {re.escape(name)} (is )?{re.escape(versions[name])}\b", output):
            unexplained.append(f"{name} {versions[name]} (uv: {uv_versions[name]})")
    # Different releases can have different dependencies, but the same releases cannot.
    if not differing:
        missing = sorted(uv_versions.keys() - versions.keys())
        unexplained += [f"{name} is missing" for name in missing]
    if unexplained:
        return Comparison("DIFFERS", len(in_both), f"{details}: {', '.join(unexplained)}")
    if differing:
        return Comparison("forced", len(in_both), f"{details}: {', '.join(differing)}")
    return Comparison("same", len(in_both), details)


def main() -> int:
    """Compare each package, print a line for it, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("packages", nargs="*", help=f"default: those in {PACKAGES.name}")
    parser.add_argument("--gpu", default="T4")
    parser.add_argument("--driver", default="580")
    parser.add_argument("--python", help="default: envbuild chooses")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    packages = arguments.packages or PACKAGES.read_text().split()
    options = ["--gpu", arguments.gpu, "--driver", arguments.driver]
    if arguments.python:
        options += ["--python", arguments.python]

    verdicts: Counter[str] = Counter()
    compared = 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = pool.map(partial(compare_locks, options=options), packages)
        for package, (verdict, count, details) in zip(packages, results, strict=True):
            print(f"{verdict:10} {package:26} {details}", flush=True)
            verdicts[verdict] += 1
            compared += count
    summary = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    print(f"{len(packages)} packages, {compared} versions compared: {summary}")
    return 1 if verdicts["FAILED"] or verdicts["DIFFERS"] else 0


if __name__ == "__main__":
    sys.exit(main())
