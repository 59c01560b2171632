"""MATLAB: which release is installed, and starting ``smoke.m`` in it."""

import os
import re
import subprocess

from ..isolation import Skip

MYPY = False
if MYPY:
    from typing import Any, Dict, List

PRELOAD = ()
# Its first use of a GPU may compile the libraries' PTX.
TIME_LIMIT = 900

# -batch is simpler, but came only with R2019a.
_SCRIPT = "try, smoke('%s', '%s'); catch e, disp(e.message); exit(1); end; exit(0)"


def locate():
    # type: () -> List[str]
    """The real place of each ``matlab`` on the PATH."""
    paths = (os.path.join(folder, "matlab") for folder in os.environ.get("PATH", "").split(":"))
    return [os.path.realpath(p) for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)]


def describe():
    # type: () -> Dict[str, Any]
    """Read from the installation, since starting MATLAB takes a licence."""
    if not locate():
        raise RuntimeError("there is no matlab on the PATH")
    root = os.path.dirname(os.path.dirname(locate()[0]))
    with open(os.path.join(root, "VersionInfo.xml")) as file:
        release = re.search(r"<release>(R\d{4}[ab])", file.read())
    if not release:
        raise RuntimeError("VersionInfo.xml in %s names no release" % root)
    return {"version": release.group(1)}


def _run(device, choice):
    # type: (str, str) -> Dict[str, Any]
    if not os.environ.get("MLM_LICENSE_FILE"):
        raise Skip("it needs a licence, and MLM_LICENSE_FILE is not set")
    command = [locate()[0], "-nodisplay", "-nosplash", "-r", _SCRIPT % (device, choice)]
    script_folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    matlab = subprocess.Popen(
        command, cwd=script_folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    output = matlab.communicate()[0].decode("utf-8", "replace")
    # It also ends with 0 where it gives up asking for a login.
    ending = re.search(r"All passed on (.+)\.", output)
    if matlab.returncode or not ending:
        raise RuntimeError(output[-400:])
    passed = ", ".join(re.findall(r"passed +(\w+) ", output.partition("All passed")[0]))
    gpu = ending.group(1)[len("the ") :] if device == "gpu" else None
    return {"gpu": gpu, "summary": "%s on %s" % (passed, ending.group(1))}


def smoke(device):
    # type: (str) -> Dict[str, Any]
    return _run(device, "quick")


def batchnorm(device):
    # type: (str) -> Dict[str, Any]
    return _run(device, "slow")


QUICK = [smoke]
FULL = [smoke, batchnorm]
