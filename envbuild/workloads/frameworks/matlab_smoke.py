"""Read which MATLAB release is installed, and run the workloads of ``smoke.m`` in MATLAB."""

import os
import re
import subprocess

from ..isolation import Skip

MYPY = False
if MYPY:
    from typing import Any, Dict, List

PRELOAD = ()
# The first use of a GPU may compile the PTX of MATLAB's libraries.
TIME_LIMIT = 900

_MAX_ERROR_LENGTH = 400
# The option -batch would be simpler, but releases before R2019a do not have it.
_MATLAB_COMMAND = "try, smoke('%s', '%s'); catch e, disp(e.message); exit(1); end; exit(0)"


def locate():
    # type: () -> List[str]
    """Return the real path of each ``matlab`` program on the PATH."""
    programs = []
    for folder in os.environ.get("PATH", "").split(":"):
        path = os.path.join(folder, "matlab")
        if os.path.isfile(path) and os.access(path, os.X_OK):
            programs.append(os.path.realpath(path))
    return programs


def describe():
    # type: () -> Dict[str, Any]
    """Return MATLAB's release, such as "R2024b", as the ``version``.

    The release is read from MATLAB's files, because starting MATLAB needs a licence.
    """
    programs = locate()
    if not programs:
        raise RuntimeError("there is no matlab on the PATH")
    root = os.path.dirname(os.path.dirname(programs[0]))
    with open(os.path.join(root, "VersionInfo.xml")) as file:
        release = re.search(r"<release>(R\d{4}[ab])", file.read())
    if not release:
        raise RuntimeError("VersionInfo.xml in %s names no release" % root)
    return {"version": release.group(1)}


def _run_script(device, choice):
    # type: (str, str) -> Dict[str, Any]
    """Run ``smoke.m`` in MATLAB, and return the GPU's name and a summary of what passed.

    ``device`` is "cpu" or "gpu". ``choice`` says which workloads to run: "quick" or "slow".
    """
    if not os.environ.get("MLM_LICENSE_FILE"):
        raise Skip("it needs a licence, and MLM_LICENSE_FILE is not set")
    command = [locate()[0], "-nodisplay", "-nosplash", "-r", _MATLAB_COMMAND % (device, choice)]
    script_folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    matlab = subprocess.Popen(
        command, cwd=script_folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    output = matlab.communicate()[0].decode("utf-8", "replace")
    # The exit code is not enough, because it is also 0 if MATLAB gives up waiting for a login.
    success = re.search(r"All passed on the (.+)\.", output)
    if matlab.returncode or not success:
        raise RuntimeError(output[-_MAX_ERROR_LENGTH:])
    device_name = success.group(1)
    passed_names = re.findall(r"passed +(\w+) ", output.partition("All passed")[0])
    return {
        "gpu": device_name if device == "gpu" else None,
        "summary": "%s on the %s" % (", ".join(passed_names), device_name),
    }


def smoke(device):
    # type: (str) -> Dict[str, Any]
    """Start MATLAB once, and run all the quick workloads of ``smoke.m`` in it."""
    return _run_script(device, "quick")


def batchnorm(device):
    # type: (str) -> Dict[str, Any]
    """Run the slow workload of ``smoke.m``: batch normalisation of large images."""
    return _run_script(device, "slow")


QUICK = [smoke]
FULL = [smoke, batchnorm]
