"""Write one archive that tests envbuild on a GPU machine with no network.

It holds envbuild with the packages that verifying needs, the GPU tests, and Podman.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

import envbuild
from envbuild.engines.conda_tools import install_tool
from envbuild.engines.embedded_engine import PODMAN_SPECS, PODMAN_TOOL
from envbuild.indexes.installer_environment import make_installer_environment
from envbuild.indexes.python_index import find_uv
from envbuild.indexes.settings import Sources
from envbuild.util.errors import BadInputError, EnvbuildError, UnavailableError
from envbuild.util.file_writing import write_atomic
from envbuild.util.process import last_line, run_captured
from envbuild.util.progress import SILENT

MAX_BYTES = 55_000_000
KIT_NAME = "envbuild-kit"

_HERE = Path(__file__).resolve().parent
_REPOSITORY = _HERE.parents[1]
# Only locking and building need these, and they are the largest by far.
_LEFT_OUT_PACKAGES = ("uv", "py-rattler", "pysequoia")
_ENGINE_PROGRAMS = ("bin/podman", "bin/runc", "bin/conmon", "lib/podman/netavark")
_ENGINE_FILES = (".complete", "etc/containers/policy.json", "share/containers/seccomp.json")
_PYTEST_SETTINGS = "[pytest]\npythonpath = .\nmarkers = gpu\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/offline-kit", description=__doc__)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path(f"dist/{KIT_NAME}.tar.gz"),
        help="the archive to write (default: %(default)s)",
    )
    parser.add_argument(
        "--python",
        default="3.12",
        help="the version of Python on the GPU machine (default: %(default)s)",
    )
    arguments = parser.parse_args()
    try:
        size = write_archive(arguments.output, arguments.python)
    except EnvbuildError as error:
        print(error.message, error.hint or "", file=sys.stderr)
        return error.exit_code
    except OSError as error:
        print(f"Cannot write the kit: {error}", file=sys.stderr)
        return UnavailableError.exit_code
    print(f"Wrote {arguments.output} ({size / 1e6:.1f} MB). On the GPU machine, run:")
    print(f"  tar xf {arguments.output.name} && python3 {KIT_NAME}/run.py")
    return 0


def write_archive(output: Path, python: str) -> int:
    """Write the kit for a version of Python, such as ``3.12``, and return its size in bytes."""
    if not re.fullmatch(r"3\.(1[1-9]|[2-9][0-9])", python):
        raise BadInputError(f"--python takes 3.11 or a later version, such as 3.12, not {python}.")
    sources = Sources.discover()
    with tempfile.TemporaryDirectory() as scratch:
        kit = Path(scratch, KIT_NAME)
        packages = install_packages(kit / "site", python, sources)
        engine = install_tool(PODMAN_TOOL, PODMAN_SPECS, sources, SILENT, Path(scratch))
        engine_packages = copy_engine(engine, kit / "engine")
        copy_tests_and_runner(kit)
        commit = run_captured(["git", "-C", _REPOSITORY, "describe", "--always", "--dirty"])
        manifest = {
            "envbuild": f"{envbuild.__version__} {commit.stdout}".strip(),
            "python": python,
            "packages": packages,
            "engine": engine_packages,
            "runc_library_folder": str(engine / "lib"),
        }
        (kit / "kit.json").write_text(json.dumps(manifest, indent=2) + "\n")
        archive_path = Path(scratch, "archive")
        with tarfile.open(archive_path, "w:gz", compresslevel=6) as archive:
            archive.add(kit, KIT_NAME, filter=_without_owner)
        content = archive_path.read_bytes()
    if len(content) > MAX_BYTES:
        sys.exit(f"The kit is {len(content) / 1e6:.1f} MB, over {MAX_BYTES / 1e6:.0f} MB.")
    output.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(output, content)
    return len(content)


def install_packages(site: Path, python: str, sources: Sources) -> list[str]:
    """Install this checkout, pytest and their dependencies, and return each as NAME-VERSION."""
    project = tomllib.loads((_REPOSITORY / "pyproject.toml").read_text())["project"]
    needed = [text for text in project["dependencies"] if not text.startswith(_LEFT_OUT_PACKAGES)]
    install = [find_uv(), "pip", "install", "--no-config", "--no-cache", f"--target={site}"]
    install += [f"--python={sys.executable}", f"--python-version={python}"]
    install.append("--python-platform=x86_64-manylinux_2_28")
    if not sources.first_index:
        install.append("--index-strategy=unsafe-best-match")
    for arguments in (["--only-binary=:all:", "pytest", *needed], ["--no-deps", _REPOSITORY]):
        result = run_captured([*install, *arguments], make_installer_environment(sources))
        if result.returncode != 0:
            reason = sources.redact(last_line(result.stderr))
            raise UnavailableError(f"Cannot install the kit's Python packages: {reason}")
    # These name paths of this machine.
    shutil.rmtree(site / "bin")
    for path in site.glob("envbuild-*.dist-info/direct_url.json"):
        path.unlink()
    return sorted(path.stem for path in site.glob("*.dist-info"))


def copy_engine(prefix: Path, folder: Path) -> list[str]:
    """Copy the files that running a container needs, and return the names of their packages."""
    listing = subprocess.run(["ldd", *_ENGINE_PROGRAMS], cwd=prefix, capture_output=True, text=True)
    libraries = re.findall(rf"(\S+) => {re.escape(str(prefix))}/", listing.stdout)
    names = {*_ENGINE_PROGRAMS, *_ENGINE_FILES, *(f"lib/{name}" for name in libraries)}
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(prefix / name, folder / name)
    # Without their symbols, the programs are a third smaller.
    result = run_captured(["strip", *(folder / name for name in _ENGINE_PROGRAMS)])
    if result.returncode != 0:
        raise UnavailableError(f"strip fails: {last_line(result.stderr)}.", "Install binutils.")
    packages = []
    for path in sorted(prefix.glob("conda-meta/*.json")):
        record = json.loads(path.read_text())
        if names.intersection(record["files"]):
            packages.append(path.stem)
    return packages


def copy_tests_and_runner(kit: Path) -> None:
    ignored = shutil.ignore_patterns("__pycache__", Path(__file__).name)
    shutil.copytree(_HERE, kit, ignore=ignored, dirs_exist_ok=True)
    shutil.copytree(_REPOSITORY / "tests/gpu", kit / "tests/gpu", ignore=ignored)
    (kit / "tests/__init__.py").touch()
    (kit / "pytest.ini").write_text(_PYTEST_SETTINGS)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


if __name__ == "__main__":
    sys.exit(main())
