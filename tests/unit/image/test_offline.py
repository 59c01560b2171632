"""The script that takes the network from a build step."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from envbuild.util.resources import data_path
from tests.support.emulation import find_qemu

SCRIPT = data_path("templates") / "installers/offline.py"
OFFLINE = runpy.run_path(str(SCRIPT))
OPEN_SOCKETS = "import socket; socket.socket(socket.AF_UNIX); print('local'); socket.socket()"


def write_launcher(folder, machine):
    launcher = folder / "launcher"
    launcher.write_bytes(OFFLINE["build_launcher"](OFFLINE["PROCESSORS"][machine]))
    launcher.chmod(0o700)
    return launcher


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, env={"KEPT": "1"})


@pytest.mark.parametrize("through_launcher", [False, True])
def test_a_command_gets_only_local_sockets(tmp_path, through_launcher):
    if os.uname().machine != "x86_64" and through_launcher:
        pytest.skip("this launcher is for x86-64")
    start = [write_launcher(tmp_path, "x86_64")] if through_launcher else [sys.executable, SCRIPT]
    result = run(*start, sys.executable, "-c", OPEN_SOCKETS)
    assert result.stdout == "local\n"
    assert "Network is unreachable" in result.stderr


def test_a_command_is_not_run_if_the_launcher_has_left_it_a_network():
    hide_interfaces = "import runpy, socket; socket.if_nameindex = lambda: [(1, 'lo'), (2, 'eth0')]"
    start = f"{hide_interfaces}; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    result = run(sys.executable, "-c", start, "--after-launcher", "/bin/echo", "ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot take the network" in result.stderr


def test_the_launcher_for_arm_asks_for_the_filter_and_runs_its_arguments(tmp_path):
    launcher = write_launcher(tmp_path, "aarch64")
    result = run(find_qemu(), "-strace", launcher, "/bin/sh", "-c", "echo $KEPT")
    assert result.stdout == "1\n"
    calls = result.stderr.replace("PR_SET_NO_NEW_PRIVS", "38").replace("PR_SET_SECCOMP", "22")
    assert "prctl(38,1,0,0,0" in calls
    assert f"prctl(22,2,{OFFLINE['LAUNCHER_ADDRESS'] + OFFLINE['FILTER_OFFSET']}" in calls


# An emulator takes no filter. The first argument says whether the launcher works under this one.
EMULATOR = f"""
import ctypes, os, runpy, socket, sys
socket.if_nameindex = lambda: [(1, "lo"), (2, "eth0")]
script = runpy.run_path({str(SCRIPT)!r})["main"].__globals__
# If these tests are themselves emulated, PR_GET_SECCOMP fails, and the real processor is the other.
is_native = ctypes.CDLL(None).prctl(21) >= 0
[real] = [name for name in script["PROCESSORS"] if (name == os.uname().machine) == is_native]
launcher = script["build_launcher"](script["PROCESSORS"][real])
if sys.argv.pop(1) == "fails":
    launcher = b"#!/bin/sh\\nexit 127\\n"
script.update(install_filter=lambda _: None, build_launcher=lambda _: launcher)
script["main"]()
"""


def test_only_a_best_effort_step_runs_if_the_launcher_fails():
    start = (sys.executable, "-c", EMULATOR, "fails")
    result = run(*start, "--best-effort", "/bin/echo", "ran")
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "warning: this engine cannot take the network" in result.stderr
    strict = run(*start, "/bin/echo", "ran")
    assert (strict.returncode, strict.stdout) == (127, "")


def test_a_best_effort_step_loses_its_network_behind_a_launcher_that_works():
    command = (sys.executable, "-c", OPEN_SOCKETS)
    result = run(sys.executable, "-c", EMULATOR, "works", "--best-effort", *command)
    assert (result.stdout, "warning" in result.stderr) == ("local\n", False)
    assert "Network is unreachable" in result.stderr


def test_an_install_step_asks_only_for_a_best_effort(cli, shelf):
    shelf.add("alpha", "1.0")
    assert cli("render", "alpha", "--python", "3.12", "-o", "out").code == 0
    assert "offline.py --best-effort " in Path("out/Dockerfile").read_text()
