"""A Docker daemon and a registry of the tests' own."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


def need(present, what):
    """Skip where something is absent, unless the run has promised to provide everything."""
    if not present:
        (pytest.fail if os.environ.get("ENVBUILD_TESTS_SKIP_NOTHING") else pytest.skip)(
            f"needs {what}"
        )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def docker_daemon(programs=None):
    """Its DOCKER_HOST. It has its own storage, and leaves the network as it is.

    ``programs`` is a folder to put first on its PATH.
    """
    with short_folder() as root, dockerd(root, programs):
        yield f"unix://{root}/sock"


@contextmanager
def short_folder():
    """A socket's path must be short."""
    with tempfile.TemporaryDirectory(prefix="eb-", dir="/tmp", ignore_cleanup_errors=True) as name:
        try:
            yield Path(name)
        finally:
            # dockerd leaves the host's network mounted there.
            if os.path.exists(network := f"{name}/run/netns/default"):
                subprocess.run(["umount", network], capture_output=True)


@contextmanager
def dockerd(root, programs=None):
    """The process of a daemon that listens on ``sock`` in this folder, and stores in ``data``."""
    program = shutil.which("dockerd") or shutil.which("/usr/sbin/dockerd")
    need(program and os.geteuid() == 0, "root and dockerd (Debian's docker.io)")
    (root / "daemon.json").write_text("{}")
    command = [program, f"--config-file={root}/daemon.json", f"--host=unix://{root}/sock"]
    command += [f"--data-root={root}/data", f"--exec-root={root}/run", f"--pidfile={root}/pid"]
    command += ["--iptables=false", "--ip-forward=false", "--ip-masq=false", "--bridge=none"]
    if programs:
        command = ["env", f"PATH={programs}{os.pathsep}{os.environ['PATH']}", *command]
    with _serving(command, root / "log", lambda log: "API listen on" in log) as process:
        yield process


@contextmanager
def registry(folder, auth=None, tls=None):
    """Its host and port. ``auth`` and ``tls`` are those sections of its settings."""
    need(shutil.which("docker-registry"), "a registry (Debian's docker-registry)")
    address = f"127.0.0.1:{free_port()}"
    settings = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": f"{folder}/data"}},
        "http": {"addr": address} | ({"tls": tls} if tls else {}),
    }
    (folder / "config.yml").write_text(json.dumps(settings | ({"auth": auth} if auth else {})))
    command = ["docker-registry", "serve", folder / "config.yml"]
    with _serving(command, folder / "log", lambda log: "listening on" in log):
        yield address


@contextmanager
def _serving(command, log, is_ready):
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as daemon:
        try:
            deadline = time.monotonic() + 120
            while not is_ready(log.read_text()):
                assert daemon.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield daemon
        finally:
            daemon.terminate()
