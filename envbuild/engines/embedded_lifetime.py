"""Track which processes use the embedded engine, so that the last one can shut it down."""

import os
import signal
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from envbuild.util.errors import UnavailableError
from envbuild.util.mutexes import shared_mutex

# Where Podman records its pause process, relative to XDG_RUNTIME_DIR.
_PAUSE_PID_FILE = "libpod/tmp/pause.pid"


@contextmanager
def keep_engine_running(run_folder: Path, remove_leftovers: Callable[[], object]) -> Iterator[None]:
    """Count this process as a user of the engine during the ``with`` block.

    The last user to leave stops the pause process, which holds a rootless Podman's namespaces and
    all the mounts in them. If an earlier user was killed, it first calls ``remove_leftovers``.
    """
    markers = run_folder / "users"

    def shut_down() -> None:
        # A failure here must not hide the command's own result. The next run tries again.
        with suppress(UnavailableError, OSError):
            abandoned = list(markers.iterdir())
            if abandoned:
                remove_leftovers()
            for abandoned_marker in abandoned:
                abandoned_marker.unlink()
        _stop_pause_process(run_folder)

    with shared_mutex("embedded-in-use", shut_down):
        marker = markers / uuid.uuid4().hex
        # On a full disk the engine must still open, so that `envbuild prune` can free some space.
        with suppress(OSError):
            markers.mkdir(exist_ok=True)
            marker.touch()
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)


def _stop_pause_process(run_folder: Path) -> None:
    pid_file = run_folder / _PAUSE_PID_FILE
    with suppress(OSError, ValueError):
        pid = int(pid_file.read_text())
        pid_file.unlink()
        # The process may have ended long ago, and another may have its id.
        variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        if b"_PODMAN_PAUSE=1" in variables:
            os.kill(pid, signal.SIGKILL)
