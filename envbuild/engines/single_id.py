"""Settings for a Podman whose containers have a single user id.

Without subordinate ids, a user namespace maps only its root, to the user outside. No file in it can
have another owner, and no process can run as another user.
"""

import json
import shutil
from pathlib import Path

from envbuild.util.file_writing import write_atomic
from envbuild.util.paths import cache_dir

# The leading dot makes this an option of whichever storage driver is in use.
_IGNORE_OWNERS = ".ignore_chown_errors=true"
_CHOWN_CALLS = ("chown", "chown32", "fchown", "fchown32", "fchownat", "lchown", "lchown32")


def is_single_id_map(uid_map: str) -> bool:
    """Return whether the text of a ``/proc/PID/uid_map`` file maps only one user id."""
    range_sizes = uid_map.split()[2::3]
    return range_sizes == ["1"]


def storage_variables(current_options: str | None) -> dict[str, str]:
    """Return the environment variables that make Podman unpack every file of an image as root's.

    ``current_options`` is the user's value of ``STORAGE_OPTS``.
    """
    return {"STORAGE_OPTS": ",".join(filter(None, [current_options, _IGNORE_OWNERS]))}


def fallback_variables() -> dict[str, str]:
    """Return the environment variables that make Podman use a single id if it cannot map more.

    Podman does so by itself only if ``/etc/subuid`` has no range for ``$USER``. Ubuntu and Debian
    give each account a range, but do not install the programs that are needed to use it.
    """
    if shutil.which("newuidmap") and shutil.which("newgidmap"):
        return {}
    return {"USER": "envbuild-single-id"}


def write_seccomp_profile(original: Path) -> Path:
    """Write a copy of a seccomp profile in which ``chown`` succeeds and does nothing.

    dpkg and tar stop if they cannot give a file to another user or group. Return the copy's path.
    """
    profile = json.loads(original.read_bytes())
    for rule in profile["syscalls"]:
        rule["names"] = [name for name in rule["names"] if name not in _CHOWN_CALLS]
    profile["syscalls"].append({"names": _CHOWN_CALLS, "action": "SCMP_ACT_ERRNO", "errnoRet": 0})
    path = cache_dir("podman") / "single-id-seccomp.json"
    write_atomic(path, json.dumps(profile).encode())
    return path
