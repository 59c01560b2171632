"""Starting ``podman system service``, through which Podman serves the Docker API."""

import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from envbuild.engines.user_namespaces import check_user_namespaces
from envbuild.util.errors import UnavailableError
from envbuild.util.process import last_line, stop_if_envbuild_dies, stop_process_group

IDLE_TIMEOUT_SECONDS = 120
"""How long the service may be idle before it exits."""

_START_TIMEOUT_SECONDS = 60


class PodmanService:
    """An API service on a private socket. Creating the object starts it."""

    def __init__(self, podman: Sequence[str], env: Mapping[str, str]) -> None:
        # This is not in envbuild's own folders, since a socket's path must be short.
        self._folder = Path(tempfile.mkdtemp(prefix="envbuild-", dir="/tmp"))
        self._log = self._folder / "log"
        self.socket_path = self._folder / "podman.sock"
        arguments = [f"--time={IDLE_TIMEOUT_SECONDS}", f"unix://{self.socket_path}"]
        with self._log.open("w") as output:
            self._process = subprocess.Popen(
                [*podman, "system", "service", *arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                text=True,
                start_new_session=True,
            )
        self._watchdog = ExitStack()
        self._watchdog.enter_context(stop_if_envbuild_dies(self._process, self._folder))

    def wait_until_ready(self) -> None:
        """Wait until the service accepts connections. If it never does, stop it and raise."""
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not is_listening(self.socket_path):
            if self._process.poll() is not None or time.monotonic() > deadline:
                reason = last_line(self._log.read_text(errors="replace"))
                self.close()
                check_user_namespaces()
                raise UnavailableError(
                    f"Podman does not start: {reason}", "Choose another engine with --engine."
                )
            time.sleep(0.01)

    def close(self) -> None:
        """Stop the service and remove its socket. Calling this again does nothing."""
        stop_process_group(self._process)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._watchdog.close()


def is_listening(socket_path: Path) -> bool:
    """Return whether a Unix socket accepts connections.

    Checking for the socket's file is not enough, because the file appears a moment earlier.
    """
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(socket_path)) == 0
