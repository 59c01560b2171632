"""Run one `run` step of [image], and record what it did to the files that were already there.

Usage: run_step.py NUMBER OWNER SCRIPT_HASH COMMAND

The step runs as root. What it creates is then given to OWNER, the image's UID or UID:GID.
SCRIPT_HASH is not read: it keeps older Podman versions from reusing a step after this file changes.
Verification reads the record, and fails the check `lock` if a package's file was touched.
"""

import ctypes
import glob
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

EPOCH = 1686355200
RECORDS = "/opt/envbuild/application"
CA_BUNDLE = "/run/envbuild-ca.pem"
CA_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
)
HOME = "/home/user/"
MAX_EXAMPLES = 5
# envbuild/engines/platforms.py explains this value. On real hardware, nothing reads it.
QEMU_ARM_CPU = "max,sme=off,sve128=on"
AT_HWCAP2, HWCAP2_SME = 26, 1 << 23
# No file in these folders may be changed or removed.
PACKAGE_FOLDERS = (
    *("/opt/env/", "/opt/cudatoolkit/", "/opt/nvcc/", "/opt/envbuild/", "/var/lib/dpkg/"),
    *("/usr/", "/bin/", "/sbin/", "/lib/", "/lib64/"),
)
# But a new file in these is not part of a package, and replaces none.
OPEN_FOLDERS = ("/usr/local/", "/usr/share/", "/usr/src/", "/opt/env/share/", "/opt/env/var/")
# New files in these keep their owner and their permissions.
SYSTEM_FOLDERS = (*PACKAGE_FOLDERS, "/etc/", "/root/")


class FileState(NamedTuple):
    """Enough to tell that a file was written to. No program can set the change time back."""

    mode: int
    size: int
    changed_at: int


def list_files() -> dict[str, FileState]:
    """Return the state of everything in the image. Mounts are not part of it."""
    with open("/proc/self/mounts", errors="surrogateescape") as table:
        mounts = {line.split()[1] for line in table}
    files = {}
    folders = ["/"]
    while folders:
        for entry in os.scandir(folders.pop()):
            if entry.path not in mounts:
                status = entry.stat(follow_symlinks=False)
                files[entry.path] = FileState(status.st_mode, status.st_size, status.st_ctime_ns)
                if stat.S_ISDIR(status.st_mode):
                    folders.append(entry.path)
    return files


def has_arm_sme() -> bool:
    """Return whether the processor, real or emulated, has Arm's Scalable Matrix Extension."""
    if os.uname().machine != "aarch64":
        return False
    return bool(ctypes.CDLL(None).getauxval(AT_HWCAP2) & HWCAP2_SME)


def make_environment() -> dict[str, str]:
    """Return the step's variables. An engine adds the user's proxies, which may have passwords."""
    variables = {"PYTHONDONTWRITEBYTECODE": "1"}
    if has_arm_sme():
        variables["QEMU_CPU"] = QEMU_ARM_CPU
    if os.path.isfile(CA_BUNDLE) and os.path.getsize(CA_BUNDLE):
        variables |= dict.fromkeys(CA_VARIABLES, CA_BUNDLE)
    for name, value in os.environ.items():
        if not (name.lower().endswith("_proxy") and "@" in value):
            variables[name] = value
    return variables


def run_command(command: str, variables: dict[str, str]) -> int:
    """Run a shell command, in which any failing line or part of a pipe is a failure."""
    shell = ["bash", "-eo", "pipefail"] if shutil.which("bash") else ["sh", "-e"]
    process = subprocess.Popen(
        [*shell, "-c", "--", command], env=variables, umask=0o022, start_new_session=True
    )
    exit_code = process.wait()
    # A process in the background must not change files after they were compared.
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    return exit_code


def is_new_package_file(path: str, in_workdir: bool) -> bool:
    """Return whether a new file adds to the installed packages."""
    # `pip install --target` can put a package anywhere.
    if path.endswith(".dist-info/METADATA"):
        return True
    # Importing a package may fill a cache beside it, as Numba's does.
    if in_workdir or "/__pycache__/" in path:
        return False
    return path.startswith(PACKAGE_FOLDERS) and not path.startswith(OPEN_FOLDERS)


def describe_changes(
    before: dict[str, FileState], after: dict[str, FileState], workdir: str, own: set[str]
) -> dict[str, object]:
    """Return the step's record: what it did to packages, and which workdir files it changed.

    ``own`` has the paths that earlier steps created. They belong to no package.
    """
    package_changes = []
    workdir_changes = []
    for path in sorted(before.keys() | after.keys()):
        old, new = before.get(path), after.get(path)
        if old == new or path in own:
            continue
        if new and stat.S_ISDIR(new.mode) and (old is None or stat.S_ISDIR(old.mode)):
            continue
        in_workdir = path.startswith(f"{workdir}/")
        if old is None:
            if is_new_package_file(path, in_workdir):
                package_changes.append(f"added {path}")
        elif in_workdir:
            workdir_changes.append(path.removeprefix(f"{workdir}/"))
        elif path.startswith(PACKAGE_FOLDERS) and not stat.S_ISDIR(old.mode):
            package_changes.append(f"{'changed' if new else 'removed'} {path}")
    return {
        "package_changes": len(package_changes),
        "examples": package_changes[:MAX_EXAMPLES],
        "workdir_changes": workdir_changes,
    }


def read_own_paths() -> set[str]:
    """Return the paths that earlier steps created among the packages' files."""
    paths: set[str] = set()
    for listing in glob.glob(f"{RECORDS}/*.created"):
        with open(listing) as file:
            paths.update(json.load(file))
    return paths


def hand_over(path: str, mode: int, owner: str) -> None:
    """Give a new file to the image's user. Let every user read it, and write to it in HOME."""
    uid, _, gid = owner.partition(":")
    # An engine that has only one user id cannot change owners.
    with suppress(OSError):
        os.chown(path, int(uid), int(gid or 0))
    added = 0o666 if path.startswith(HOME) else 0o444
    if mode & stat.S_IXUSR:
        added |= 0o111
    os.chmod(path, stat.S_IMODE(mode) & ~(stat.S_ISUID | stat.S_ISGID) | added)


def main() -> None:
    variables = make_environment()
    if os.environ.keys() - variables.keys():
        # Only exec really drops the variables. This process would still show them in /proc.
        os.execve(sys.executable, sys.orig_argv, variables)
    number, owner, _, command = sys.argv[1:]
    workdir = os.getcwd()
    own = read_own_paths()
    before = list_files()
    exit_code = run_command(command, variables)
    if exit_code:
        sys.exit(
            f"The step ended with exit code {exit_code if exit_code > 0 else 128 - exit_code}."
        )

    after = list_files()
    os.makedirs(RECORDS, exist_ok=True)
    created = sorted(path for path in after.keys() - before if path.startswith(PACKAGE_FOLDERS))
    records = {
        f"{RECORDS}/step-{number}.json": describe_changes(before, after, workdir, own),
        f"{RECORDS}/step-{number}.created": created,
    }
    for path, content in records.items():
        with open(path, "w") as record:
            json.dump(content, record)
        os.chmod(path, 0o644)
    changed = [path for path, state in after.items() if before.get(path) != state]
    for path in changed:
        is_users = path.startswith(f"{workdir}/") or not path.startswith(SYSTEM_FOLDERS)
        if path not in before and is_users and not stat.S_ISLNK(after[path].mode):
            hand_over(path, after[path].mode, owner)
    for path in [*changed, *records, RECORDS]:
        os.utime(path, (EPOCH, EPOCH), follow_symlinks=False)


if __name__ == "__main__":
    main()
