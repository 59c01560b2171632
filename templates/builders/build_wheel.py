"""Build a source into a wheel: build_wheel.py NAME FINGERPRINT [--precompile]

The source is in /opt/envbuild-source, where recipe.json says how to build it. This runs in a stage
of its own, of which only the wheel in /opt/envbuild-built is kept. NAME and FINGERPRINT are for the
engine's log and cache.

With --precompile it builds the output of select_inputs.py instead, and keeps the compiled files for
the real build that follows.
"""

import filecmp
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from make_editable import make_editable

SOURCE, INPUTS = Path("/opt/envbuild-source"), Path("/opt/envbuild-inputs")
OUTPUT = Path("/opt/envbuild-built")
# Paths and times end up in what is compiled, so they are the same in every build.
WORK, EPOCH = Path("/tmp/envbuild-source"), 1686355200
# These compile in a temporary folder, unless they are given one.
BUILD_DIR_BACKENDS = ("mesonpy", "scikit_build_core")
# What one nvcc takes for torch's headers and templates.
MEMORY_PER_JOB = 4 * 2**30
CAUSE = re.compile(r"\berror\b.*:|\w(Error|Exception|error): |\bfatal\b|\bKilled\b")
BOILERPLATE = re.compile(r"^\s*error: (subprocess-exited|metadata-generation|failed-wheel)|-Werror")


class BuildError(Exception):
    """pip failed. The message has the lines of its output that name a cause."""


def unpack(archive: Path, folder: Path) -> Path:
    """Unpack an archive, and return the folder that is its top."""
    folder.mkdir(exist_ok=True)
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                path = zipped.extract(info, folder)
                if info.external_attr >> 16 & 0o100:
                    os.chmod(path, 0o755)
    else:
        with tarfile.open(archive) as packed:
            packed.extractall(folder, filter="tar")
    for found in folder.rglob("*"):
        os.utime(found, (EPOCH, EPOCH), follow_symlinks=False)
    tops = list(folder.iterdir())
    return tops[0] if len(tops) == 1 and tops[0].is_dir() else folder


def files_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def update_tree(source: Path, tree: Path) -> None:
    """Move a source's new and changed files into a tree that was built before, as edits."""
    for name in sorted(files_in(source)):
        new, old = source / name, tree / name
        if new.is_dir() and not new.is_symlink():
            old.mkdir(exist_ok=True)
        elif new.is_symlink() or not (old.is_file() and filecmp.cmp(new, old, shallow=False)):
            new.replace(old)
            os.utime(old, follow_symlinks=False)


def backend_of(source: Path) -> str:
    """Return the top-level module of a source's build backend."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        project = tomllib.loads((source / "pyproject.toml").read_text("utf-8"))
        return re.split(r"[.:]", project["build-system"]["build-backend"])[0]
    return "setuptools"


def jobs() -> int:
    sizes = [int(re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        limit = Path("/sys/fs/cgroup", name)
        if limit.is_file() and (text := limit.read_text().strip()).isdecimal():
            sizes.append(int(text))
    return max(1, min(len(os.sched_getaffinity(0)), min(sizes) // MEMORY_PER_JOB))


def environment(recipe: dict[str, Any]) -> dict[str, str]:
    env = dict(os.environ, HOME="/tmp", LANG="C.UTF-8", PYTHONHASHSEED="0")
    env |= {"PATH": f"/opt/env/bin:{env['PATH']}", "SOURCE_DATE_EPOCH": str(EPOCH)}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_ROOT_USER_ACTION": "ignore"}
    env["MAX_JOBS"] = env["CMAKE_BUILD_PARALLEL_LEVEL"] = str(jobs())
    if os.path.isfile(bundle := "/run/secrets/ca"):
        env["SSL_CERT_FILE"] = env["REQUESTS_CA_BUNDLE"] = env["CURL_CA_BUNDLE"] = bundle
    if listed := recipe["architectures"]:
        home = cuda_home()
        env |= {"CUDA_HOME": home, "CUDA_PATH": home, "PATH": f"{home}/bin:{env['PATH']}"}
        env |= {"FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": listed}
        real = (a[:-4] if a.endswith("+PTX") else f"{a}-real" for a in listed.split(";"))
        env["CUDAARCHS"] = ";".join(real).replace(".", "")
    return env | dict(recipe["variables"])


def cuda_home() -> str:
    on_path = os.path.dirname(os.path.dirname(shutil.which("nvcc") or ""))
    for home in ("/opt/nvcc/cuda", os.environ.get("CUDA_HOME"), on_path, "/usr/local/cuda"):
        if home and os.path.isfile(f"{home}/bin/nvcc"):
            return home
    sys.exit("error: the base image has no nvcc, and conda-forge has none for this CUDA")


def run_pip(source: Path, recipe: dict[str, Any], output: Path) -> None:
    """pip buries the cause of a failure, so that is said again at the end."""
    command = ["/opt/env/bin/python", "-m", "pip", "wheel", "--verbose", "--no-deps", "--no-index"]
    command += ["--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    # The lock has chosen the Python, and takes a pin such as ==3.11.4 for its series.
    command.append("--ignore-requires-python")
    if recipe["precompile"] and backend_of(source) in BUILD_DIR_BACKENDS:
        command.append(f"--config-settings=build-dir={WORK}/compiled")
    command += ["--wheel-dir", str(output), "."]
    causes = []
    env, pipe = environment(recipe), subprocess.PIPE
    with subprocess.Popen(
        command, cwd=source, env=env, stdout=pipe, stderr=subprocess.STDOUT
    ) as pip:
        for raw in pip.stdout or ():
            print(line := raw.decode(errors="replace").rstrip(), flush=True)
            if CAUSE.search(line) and not BOILERPLATE.search(line):
                causes.append(line.strip())
    if pip.returncode:
        first = list(dict.fromkeys(causes))[:8]
        raise BuildError("\n".join([f"error: {recipe['name']} did not build:", *first]))


def read_recipe(folder: Path) -> tuple[dict[str, Any], Path]:
    """Return the recipe in a folder, and its archive once that has the right hash."""
    recipe = json.loads((folder / "recipe.json").read_text())
    archive = folder / recipe["file"]
    with archive.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != recipe["sha256"]:
            sys.exit(f"error: hash mismatch for {recipe['file']}")
    return recipe, archive


def precompile() -> None:
    recipe, archive = read_recipe(INPUTS)
    source = unpack(archive, WORK)
    given = files_in(source)
    if not given:
        shutil.rmtree(WORK)
        return
    print(f"Compiling the extensions of {recipe['name']}", flush=True)
    try:
        with tempfile.TemporaryDirectory() as output:
            run_pip(source, recipe, Path(output))
    except BuildError:
        print("They do not compile without the Python code, so the next step compiles them.")
        shutil.rmtree(WORK)
        return
    # These were made from stand-ins, and must not reach the real wheel.
    for path in [*source.glob("build/lib*/**/*.py"), *source.glob("**/*.egg-info/SOURCES.txt")]:
        if path.relative_to(source).as_posix() not in given:
            path.unlink()


def build() -> None:
    recipe, archive = read_recipe(SOURCE)
    if WORK.exists():
        with tempfile.TemporaryDirectory() as folder:
            whole = unpack(archive, Path(folder))
            source, given = WORK / whole.name, files_in(whole)
            update_tree(whole, source)
    else:
        source = unpack(archive, WORK) / (recipe["subdirectory"] or "")
        given = files_in(source)
    print(f"Building {recipe['name']}", flush=True)
    try:
        run_pip(source, recipe, OUTPUT)
    except BuildError as error:
        sys.exit(str(error))
    (wheel,) = OUTPUT.glob("*.whl")
    name = re.sub(r"[-_.]+", "-", wheel.name.partition("-")[0]).lower()
    if name != recipe["name"]:
        sys.exit(f"error: its script calls it {name}, so require it as '{name} @ PLACE'")
    if recipe["editable"]:
        make_editable(wheel, source, given, recipe["mounted"])
    # The engine would store it with the stage.
    shutil.rmtree(WORK)


if __name__ == "__main__":
    if "--precompile" in sys.argv:
        precompile()
    else:
        build()
