"""Activate the running Python's environment, so that the jobs run as a user's programs would."""

import glob
import json
import os
import subprocess
import sys

from .probes import distributions, elf

# The scripts print to stderr, so that stdout has only the list of variables.
_SOURCE_AND_PRINT_VARIABLES = 'for script in "$@"; do . "$script" >&2; done; exec env -0'


def activate_environment():
    # type: () -> None
    """Put the running Python's ``bin`` folder on PATH, and set its conda environment's variables.

    The dynamic loader reads LD_LIBRARY_PATH only when a process starts, so this process restarts if
    that variable changes.
    """
    bin_folder = os.path.dirname(sys.executable)
    search_path = os.environ.get("PATH", os.defpath)
    if bin_folder in search_path.split(os.pathsep):
        return
    os.environ["PATH"] = bin_folder + os.pathsep + search_path
    if not os.path.isdir(os.path.join(sys.prefix, "conda-meta")):
        return

    os.environ["CONDA_PREFIX"] = sys.prefix
    old_library_path = os.environ.get("LD_LIBRARY_PATH")
    _set_configured_variables()
    _run_activation_scripts()
    # If a script took the folder off the PATH, the process would restart for ever.
    is_active = bin_folder in os.environ.get("PATH", "").split(os.pathsep)
    if is_active and os.environ.get("LD_LIBRARY_PATH") != old_library_path:
        os.execv(sys.executable, [sys.executable] + sys.argv)


def _set_configured_variables():
    # type: () -> None
    """Set the variables that were saved with ``conda env config vars``."""
    try:
        with open(os.path.join(sys.prefix, "conda-meta", "state")) as file:
            os.environ.update(json.load(file)["env_vars"])
    except (EnvironmentError, ValueError, KeyError, TypeError):
        pass


def _run_activation_scripts():
    # type: () -> None
    """Source conda's activation scripts in a shell, and copy the variables that they set."""
    scripts = sorted(
        glob.glob(distributions.escape_glob(sys.prefix) + "/etc/conda/activate.d/*.sh")
    )
    shells = [path for path in ("/bin/bash", "/bin/sh") if os.path.exists(path)]
    if not scripts or not shells:
        return
    command = [shells[0], "-c", _SOURCE_AND_PRINT_VARIABLES, "sh"] + scripts
    output, _ = subprocess.Popen(command, stdout=subprocess.PIPE).communicate()
    for entry in output.split(b"\0"):
        name, _separator, value = elf.to_native_str(entry).partition("=")
        if name:
            os.environ[name] = value
