"""Real wheels, installed on this machine from the sources that it is set up for."""

import subprocess
import sys

from uv import find_uv_bin

from envbuild.indexes.installer_environment import make_installer_environment
from envbuild.indexes.settings import Sources


def install(*arguments, python=sys.executable):
    command = [find_uv_bin(), "pip", "install", "-q", "--no-config", "--no-cache"]
    command += ["--index-strategy=unsafe-best-match"]  # as pip does, where there are several
    command += [f"--python={python}", *arguments]
    subprocess.run(command, env=make_installer_environment(Sources.discover()), check=True)


def environment(folder, *requirements):
    """A virtual environment with these packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    install(*requirements, python=folder / "bin/python")
    return folder
