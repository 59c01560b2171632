"""Name and label temporary containers, and tell whether the process that started one is alive."""

import os
import re
import socket
import uuid
from collections.abc import Mapping
from pathlib import Path

CONTAINER_LABEL = "io.envbuild.temporary"
_OWNER_LABEL = "io.envbuild.owner"


def new_container_name() -> str:
    """Return a unique name for a temporary container."""
    return f"envbuild-{uuid.uuid4().hex[:12]}"


def is_generated_container_name(name: str) -> bool:
    """Return whether :func:`new_container_name` made this name. A leading ``/`` is allowed."""
    return re.fullmatch(r"/?envbuild-[0-9a-f]{12}", name) is not None


def owner_labels() -> dict[str, str]:
    """Return the labels that mark a container as temporary, and as started by this process."""
    return {CONTAINER_LABEL: "true", _OWNER_LABEL: f"{os.getpid()}@{_pid_namespace_id()}"}


def is_owner_running(labels: Mapping[str, str]) -> bool | None:
    """Return whether the process that started a container still runs.

    Return None if that cannot be known, because it ran on another machine or in another container.
    """
    pid, _, namespace = labels.get(_OWNER_LABEL, "").partition("@")
    if namespace != _pid_namespace_id() or not pid.isdecimal():
        return None
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _pid_namespace_id() -> str:
    """Return a string that identifies this process's PID namespace, on this boot of this host.

    A process id has meaning only in its own namespace. The host name alone does not identify the
    namespace: CI jobs may share a host name and an engine, and still have separate process ids.
    """
    host = socket.gethostname()
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{host}/{boot_id}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return host
