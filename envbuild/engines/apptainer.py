"""Apptainer, or its sibling Singularity: finding it, and converting images with it."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Mapping
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

from envbuild.engines import conda_tools
from envbuild.indexes.settings import Sources
from envbuild.util import home
from envbuild.util.errors import UnavailableError
from envbuild.util.process import capture, last_line, streamed
from envbuild.util.progress import Progress

TOOL = "apptainer"
LIMITED_ROOT = "Requesting capability set"
"""Its complaint where root lacks some of root's powers, as in a container."""

# The first releases with --no-eval. Without it a shell would read the values of variables.
_OLDEST = {"apptainer": (1, 1), "singularity": (3, 10)}
_VERSION = re.compile(r"((apptainer|singularity)\S*) version (([0-9]+)\.([0-9]+)\S*)", re.I)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FAULT = re.compile(r"^(?:FATAL:  |ERROR:  |ERROR  :) (.*)", re.MULTILINE)
_PATIENCE = 60
# Apptainer mounts containers inside its prefix and its work folder, and escapes neither path.
SPECIAL_IN_OWN_PATHS = re.compile(r'[\s,:"\\]')


@dataclass(frozen=True)
class Apptainer:
    program: str
    description: str
    prefix: str
    """Of the variables that it reads: APPTAINER or SINGULARITY."""
    env: Mapping[str, str]

    @property
    def scratch(self) -> str | None:
        """The folder that the user or the cluster has given it for temporary files."""
        named = self.env.get("APPTAINER_TMPDIR") or self.env.get("SINGULARITY_TMPDIR")
        return os.path.abspath(named) if named else None

    def convert(self, archive: Path, sif: Path) -> None:
        """Make a ``.sif`` of what ``docker save`` wrote. The work is done beside the archive."""
        # The file records where it came from, and must not tell this machine's folders.
        self._build([str(sif), f"docker-archive:{archive.name}"], archive.parent)

    def unpack(self, sif: Path, folder: Path) -> None:
        self._build(["--sandbox", str(folder), str(sif)], folder.parent)

    def _build(self, arguments: list[str], work: Path) -> None:
        command = [self.program, "--quiet", "build", "--disable-cache", *arguments]
        env = {**self.env, f"{self.prefix}_TMPDIR": str(work), "TMPDIR": str(work)}
        with chdir(work), streamed(command, env) as process:
            output = process.communicate()[0]
        if process.returncode != 0:
            raise UnavailableError(
                f"{self.description} could not convert the image: {complaint(output)}",
                "Run it as a user other than root." if LIMITED_ROOT in output else None,
            )


def find_apptainer(progress: Progress) -> Apptainer:
    """The one on PATH, which a cluster has set up, or else a private one from conda-forge."""
    for program in filter(None, map(shutil.which, _OLDEST)):
        if found := _identify(program, os.environ):
            return found
        progress.note(f"Passing over {program}, which is too old or does not start.")
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise UnavailableError(
            "A .sif file takes Apptainer, which envbuild can install only on x86-64 Linux.",
            "Export a .tar, and run `apptainer build FILE.sif docker-archive:FILE.tar` there.",
        )
    folder = _tools_folder()
    prefix = conda_tools.installed(TOOL, folder) or conda_tools.install(
        TOOL, ["apptainer >=1.4,<2"], Sources.discover(), progress, folder
    )
    env = os.environ | {
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "APPTAINER_CONFIGDIR": str(home.cache_dir("apptainer")),
    }
    if found := _identify(str(prefix / "bin/apptainer"), env):
        return found
    raise UnavailableError(f"The Apptainer in {prefix} does not start.", "Remove that folder.")


def _tools_folder() -> Path:
    """Where to install Apptainer: under ENVBUILD_HOME if it can run from there."""
    for find_folder in (home.data_dir, home.default_data_dir):
        folder = find_folder("tools")
        if not SPECIAL_IN_OWN_PATHS.search(str(folder.resolve())):
            return folder
    raise UnavailableError(
        f"Apptainer cannot run from {folder}, since it splits its own path at spaces, commas "
        "and colons.",
        "Set ENVBUILD_HOME to a folder without those, or put an Apptainer on PATH.",
    )


def complaint(output: str) -> str:
    """Apptainer's last word on a failure, or else that of the program in the container."""
    text = _COLOUR.sub("", output)
    return last_line("\n".join(_FAULT.findall(text)) or text)


def _identify(program: str, env: Mapping[str, str]) -> Apptainer | None:
    """By its own word, since ``singularity`` is often a link to Apptainer."""
    found = _VERSION.search(capture([program, "--version"], env, timeout=_PATIENCE).stdout)
    if not found or (int(found[4]), int(found[5])) < _OLDEST[found[2].lower()]:
        return None
    return Apptainer(os.path.abspath(program), f"{found[1]} {found[3]}", found[2].upper(), env)
