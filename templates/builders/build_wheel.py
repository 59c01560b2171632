"""Build a source package into a wheel: build_wheel.py NAME HASH [--precompile]

The source is in /opt/envbuild-source, where recipe.json says how to build it. This runs in its own
stage, from which only the wheel in /opt/envbuild-built is kept. The script ignores NAME and HASH,
which are there for the engine's log and cache.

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

SOURCE_FOLDER = Path("/opt/envbuild-source")
INPUTS_FOLDER = Path("/opt/envbuild-inputs")
OUTPUT_FOLDER = Path("/opt/envbuild-built")
# nvcc.sh puts a libcuda.so.1 here. A program needs it to link to a library that uses the driver.
DRIVER_STUB_FOLDER = "/opt/nvcc/driver-stub"
# Paths and times end up in compiled files, so they must be the same in every build.
WORK_FOLDER = Path("/tmp/envbuild-source")
EPOCH = 1686355200
# These backends compile in a temporary folder, unless they are given a build folder.
BUILD_DIR_BACKENDS = ("mesonpy", "scikit_build_core")
# One nvcc process needs this much for torch's headers and templates.
MEMORY_PER_JOB = 4 * 2**30
ERROR_LINE = re.compile(
    r"\berror\b.*:|\w(Error|Exception|error): |\bfatal\b|\bKilled\b|CMake Error|^\s+ERROR: (?!Fail)"
)
GENERIC_ERROR_LINE = re.compile(
    r"^\s*error: (subprocess-exited|metadata-generation|failed-wheel)|-Werror"
)


class WheelBuildError(Exception):
    """pip failed. The message has the lines of its output that name a cause."""


def unpack_archive(archive: Path, folder: Path) -> Path:
    """Unpack an archive, and return the project's top folder."""
    folder.mkdir(exist_ok=True)
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                path = zipped.extract(info, folder)
                # zipfile does not restore the executable bit.
                if info.external_attr >> 16 & 0o100:
                    os.chmod(path, 0o755)
    else:
        with tarfile.open(archive) as packed:
            packed.extractall(folder, filter="tar")
    for member in folder.rglob("*"):
        os.utime(member, (EPOCH, EPOCH), follow_symlinks=False)
    top_level = list(folder.iterdir())
    return top_level[0] if len(top_level) == 1 and top_level[0].is_dir() else folder


def list_paths(folder: Path) -> set[str]:
    """Return the relative path of every file and folder under a folder."""
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def update_tree(source: Path, tree: Path) -> None:
    """Move new and changed files into a tree that was built before, so they look like edits."""
    for name in sorted(list_paths(source)):
        new = source / name
        old = tree / name
        if new.is_dir() and not new.is_symlink():
            old.mkdir(exist_ok=True)
        elif new.is_symlink() or not (old.is_file() and filecmp.cmp(new, old, shallow=False)):
            new.replace(old)
            os.utime(old, follow_symlinks=False)


def read_build_backend(source: Path) -> str:
    """Return the top-level module of a project's build backend."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        project = tomllib.loads((source / "pyproject.toml").read_text("utf-8"))
        return re.split(r"[.:]", project["build-system"]["build-backend"])[0]
    return "setuptools"


def count_parallel_jobs() -> int:
    """Return how many compiler processes fit in this machine's cores and memory."""
    available_kb = re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]
    memory = int(available_kb) * 1024
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        limit_file = Path("/sys/fs/cgroup", name)
        limit = limit_file.read_text().strip() if limit_file.is_file() else ""
        if limit.isdecimal():
            memory = min(memory, int(limit))
    cores = len(os.sched_getaffinity(0))
    return max(1, min(cores, memory // MEMORY_PER_JOB))


def build_environment(recipe: dict[str, Any]) -> dict[str, str]:
    """Return the environment variables for pip and the package's build script."""
    env = dict(os.environ, HOME="/tmp", LANG="C.UTF-8", PYTHONHASHSEED="0")
    env |= {"PATH": f"/opt/env/bin:{env['PATH']}", "SOURCE_DATE_EPOCH": str(EPOCH)}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_ROOT_USER_ACTION": "ignore"}
    env["MAX_JOBS"] = env["CMAKE_BUILD_PARALLEL_LEVEL"] = str(count_parallel_jobs())
    ca_bundle = "/run/secrets/ca"
    if os.path.isfile(ca_bundle):
        env["SSL_CERT_FILE"] = env["REQUESTS_CA_BUNDLE"] = env["CURL_CA_BUNDLE"] = ca_bundle
    architectures = recipe["architectures"]
    if architectures:
        home = find_cuda_home()
        env |= {"CUDA_HOME": home, "CUDA_PATH": home, "PATH": f"{home}/bin:{env['PATH']}"}
        env |= {"FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": architectures}
        env["CUDAARCHS"] = to_cmake_architectures(architectures)
        if os.path.isdir(DRIVER_STUB_FOLDER):
            stubs = f"{home}/lib64/stubs"
            env["LIBRARY_PATH"] = f"{env.get('LIBRARY_PATH', '')}:{stubs}".lstrip(":")
            link_flag = f"-Wl,-rpath-link,{DRIVER_STUB_FOLDER}"
            env["LDFLAGS"] = f"{env.get('LDFLAGS', '')} {link_flag}".lstrip()
    switches, variables = recipe["switches"], recipe["variables"]
    env |= switches | variables
    if "CMAKE_ARGS" in switches and "CMAKE_ARGS" in variables:
        # CMake takes an option's last value, so the user's win, and the other switches stay.
        env["CMAKE_ARGS"] = f"{switches['CMAKE_ARGS']} {variables['CMAKE_ARGS']}"
    return env


def to_cmake_architectures(torch_architectures: str) -> str:
    """Convert torch's notation, such as ``7.5;8.0+PTX``, to CMake's: ``75-real;80``."""
    converted = []
    for architecture in torch_architectures.replace(".", "").split(";"):
        if architecture.endswith("+PTX"):
            converted.append(architecture.removesuffix("+PTX"))
        else:
            converted.append(f"{architecture}-real")
    return ";".join(converted)


def find_cuda_home() -> str:
    """Return a folder that contains ``bin/nvcc``, or exit."""
    on_path = os.path.dirname(os.path.dirname(shutil.which("nvcc") or ""))
    for home in ("/opt/nvcc/cuda", os.environ.get("CUDA_HOME"), on_path, "/usr/local/cuda"):
        if home and os.path.isfile(f"{home}/bin/nvcc"):
            return home
    sys.exit("error: the base image has no nvcc, and conda-forge has none for this CUDA")


def run_pip(source: Path, recipe: dict[str, Any], output: Path) -> None:
    """Build a wheel with pip. On failure, raise with the error lines from its long output."""
    command = ["/opt/env/bin/python", "-m", "pip", "wheel", "--verbose", "--no-deps", "--no-index"]
    command += ["--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    # The lock has already chosen the Python, and reads a pin such as ==3.11.4 as the series 3.11.
    command.append("--ignore-requires-python")
    if recipe["precompile"] and read_build_backend(source) in BUILD_DIR_BACKENDS:
        command.append(f"--config-settings=build-dir={WORK_FOLDER}/compiled")
    command += ["--wheel-dir", str(output), "."]
    error_lines = []
    env = build_environment(recipe)
    with subprocess.Popen(
        command, cwd=source, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as pip:
        for raw_line in pip.stdout or ():
            line = raw_line.decode(errors="replace").rstrip()
            print(line, flush=True)
            if ERROR_LINE.search(line) and not GENERIC_ERROR_LINE.search(line):
                error_lines.append(line.strip())
    if pip.returncode:
        summary = list(dict.fromkeys(error_lines))[:8]
        raise WheelBuildError("\n".join([f"error: {recipe['name']} did not build:", *summary]))


def read_recipe(folder: Path) -> tuple[dict[str, Any], Path]:
    """Return the recipe in a folder and its archive's path. Exit if the hash is wrong."""
    recipe = json.loads((folder / "recipe.json").read_text())
    archive = folder / recipe["file"]
    with archive.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != recipe["sha256"]:
            sys.exit(f"error: hash mismatch for {recipe['file']}")
    return recipe, archive


def precompile_extensions() -> None:
    """Compile the extensions from the reduced source, and leave the build tree in place."""
    recipe, archive = read_recipe(INPUTS_FOLDER)
    source = unpack_archive(archive, WORK_FOLDER)
    original_paths = list_paths(source)
    if not original_paths:
        shutil.rmtree(WORK_FOLDER)
        return
    print(f"Compiling the extensions of {recipe['name']}", flush=True)
    try:
        with tempfile.TemporaryDirectory() as output:
            run_pip(source, recipe, Path(output))
    except WheelBuildError:
        print("They do not compile without the Python code, so the next step compiles them.")
        shutil.rmtree(WORK_FOLDER)
        return
    # These were made from placeholder files, and must not end up in the real wheel.
    for path in [*source.glob("build/lib*/**/*.py"), *source.glob("**/*.egg-info/SOURCES.txt")]:
        if path.relative_to(source).as_posix() not in original_paths:
            path.unlink()


def build_wheel() -> None:
    """Build the wheel from the full source, reusing any precompiled build tree."""
    recipe, archive = read_recipe(SOURCE_FOLDER)
    if WORK_FOLDER.exists():
        # The precompile step has left its compiled files there.
        with tempfile.TemporaryDirectory() as folder:
            full_source = unpack_archive(archive, Path(folder))
            source = WORK_FOLDER / full_source.name
            original_paths = list_paths(full_source)
            update_tree(full_source, source)
    else:
        source = unpack_archive(archive, WORK_FOLDER) / (recipe["subdirectory"] or "")
        original_paths = list_paths(source)
    print(f"Building {recipe['name']}", flush=True)
    try:
        run_pip(source, recipe, OUTPUT_FOLDER)
    except WheelBuildError as error:
        sys.exit(str(error))
    (wheel,) = OUTPUT_FOLDER.glob("*.whl")
    name = re.sub(r"[-_.]+", "-", wheel.name.partition("-")[0]).lower()
    if name != recipe["name"]:
        sys.exit(f"error: its script calls it {name}, so require it as '{name} @ PLACE'")
    if recipe["editable"]:
        make_editable(wheel, source, original_paths, recipe["mounted"])
    # Otherwise the engine would store the whole tree in its build cache.
    shutil.rmtree(WORK_FOLDER)


if __name__ == "__main__":
    if "--precompile" in sys.argv:
        precompile_extensions()
    else:
        build_wheel()
