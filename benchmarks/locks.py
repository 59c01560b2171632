"""Lock much-used packages, each beside torch, and compare every version with uv's.

    python benchmarks/locks.py [--gpu T4] [--driver 580] [--python 3.12] [PACKAGE...]

Exits 1 if a lock fails, or if a version differs and the output of envbuild does not
say so. The peer is ``uv pip compile`` on the same indexes, for the lock's Python and platform.
Unlike envbuild, it runs the ``setup.py`` of sdists on this machine.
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

from packaging.version import Version
from uv import find_uv_bin

from envbuild.indexes.installer_environment import make_installer_environment
from envbuild.indexes.settings import Sources
from envbuild.matrix.versions import assumed_python_release

PACKAGES = Path(__file__).with_name("packages.txt")


def envbuild_lock(package: str, options: list[str]) -> tuple[dict | None, str]:
    """Return the lock, or None if there is none, and what a user would have read."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "envbuild", "render", "torch", package, *options]
        command += ["--upgrade", "-o", "context"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        output = " ".join((result.stdout + result.stderr).split())
        if result.returncode != 0:
            return None, output
        return json.loads(Path(folder, "context/envbuild.lock").read_text()), output


def uv_versions(package: str, python: str) -> dict[str, str] | None:
    command = [find_uv_bin(), "pip", "compile", "-", "--format=pylock.toml", "--no-config"]
    command += [f"--python={sys.executable}", f"--python-version={assumed_python_release(python)}"]
    command += ["--python-platform=x86_64-manylinux_2_36", "--index-strategy=unsafe-best-match"]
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


def compare(package: str, options: list[str]) -> tuple[str, int, str]:
    """Return the verdict, how many versions were compared, and the details."""
    lock, output = envbuild_lock(package, options)
    if lock is None:
        return "FAILED", 0, output[-300:]
    python = lock["stack"]["python"]
    ours = {file["name"]: file["version"] for file in lock["wheels"] + lock.get("sdists", [])}
    theirs = uv_versions(package, python)
    details = f"{ours.get(package)} on Python {python} with torch {ours['torch']}"
    if theirs is None:
        return "uv failed", 0, details
    shared = ours.keys() & theirs.keys()
    differing = sorted(name for name in shared if Version(ours[name]) != Version(theirs[name]))
    unexplained = [
        f"{name} {ours[name]} (uv: {theirs[name]})"
        for name in differing
        if not re.search(rf" {re.escape(name)} (is )?{re.escape(ours[name])}\b", output)
    ]
    # Other releases have other dependencies, but the same releases must have the same.
    if not differing:
        unexplained += [f"{name} is missing" for name in sorted(theirs.keys() - ours.keys())]
    if unexplained:
        return "DIFFERS", len(shared), f"{details}: {', '.join(unexplained)}"
    if differing:
        return "forced", len(shared), f"{details}: {', '.join(differing)}"
    return "same", len(shared), details


def main() -> int:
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
        results = pool.map(partial(compare, options=options), packages)
        for package, (verdict, count, details) in zip(packages, results, strict=True):
            print(f"{verdict:10} {package:26} {details}", flush=True)
            verdicts[verdict] += 1
            compared += count
    summary = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    print(f"{len(packages)} packages, {compared} versions compared: {summary}")
    return 1 if verdicts["FAILED"] or verdicts["DIFFERS"] else 0


if __name__ == "__main__":
    sys.exit(main())
