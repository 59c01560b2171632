"""The names and labels that tell which envbuild process started a container."""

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
    """Return whether a name, as the API lists it, came from :func:`new_container_name`."""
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
    """Identify the namespace in which this process's id has a meaning.

    The host name is not enough: CI jobs may share it and an engine, and reuse the same ids.
    """
    host = socket.gethostname()
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{host}/{boot_id}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return host
