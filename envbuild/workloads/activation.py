"""Starting as this Python's users start: with its environment activated."""

import glob
import json
import os
import subprocess
import sys

from .probes import distributions, elf

# The scripts' own output must not be taken for the list of variables.
_SCRIPT = 'for script in "$@"; do . "$script" >&2; done; exec env -0'


def activate():
    # type: () -> None
    """Where its programs are not on the PATH, put them there.

    A conda environment may also set variables. The loader reads its own only when a process
    starts, so this one then starts again.
    """
    folder, path = os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)
    if folder in path.split(os.pathsep):
        return
    os.environ["PATH"] = folder + os.pathsep + path
    if not os.path.isdir(os.path.join(sys.prefix, "conda-meta")):
        return
    os.environ["CONDA_PREFIX"] = sys.prefix
    before = os.environ.get("LD_LIBRARY_PATH")
    _configured_variables()
    _activation_scripts()
    is_active = folder in os.environ.get("PATH", "").split(os.pathsep)
    if is_active and os.environ.get("LD_LIBRARY_PATH") != before:
        os.execv(sys.executable, [sys.executable] + sys.argv)


def _configured_variables():
    # type: () -> None
    """Those of ``conda env config vars``."""
    try:
        with open(os.path.join(sys.prefix, "conda-meta", "state")) as file:
            os.environ.update(json.load(file)["env_vars"])
    except (EnvironmentError, ValueError, KeyError, TypeError):
        pass


def _activation_scripts():
    # type: () -> None
    scripts = sorted(glob.glob(distributions.literal(sys.prefix) + "/etc/conda/activate.d/*.sh"))
    shells = [path for path in ("/bin/bash", "/bin/sh") if os.path.exists(path)]
    if scripts and shells:
        shell = subprocess.Popen([shells[0], "-c", _SCRIPT, "sh"] + scripts, stdout=subprocess.PIPE)
        for entry in shell.communicate()[0].split(b"\0"):
            name, _, value = elf.native(entry).partition("=")
            if name:
                os.environ[name] = value
