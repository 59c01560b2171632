"""Find out what the kit needs to know of this machine, and what a reader of its report will ask."""

import glob
import os
import re
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

_TIMEOUT_SECONDS = 20
# Room for a framework's image, its archive, and the engine's temporary copy.
_SCRATCH_BYTES = 15 * 10**9
# Podman cannot keep its images on these.
_UNFIT_FILE_SYSTEMS = re.compile(r"overlay|nfs|lustre|gpfs|ceph|cifs|smb|v9fs|fuse|unknown", re.I)
# Only these variables are reported, since others may hold secrets.
_VARIABLES = re.compile(
    r"(PATH|LD_LIBRARY_PATH|LD_PRELOAD|PYTHONPATH|VIRTUAL_ENV|CONDA_PREFIX|XLA_FLAGS|JAX_PLATFORMS"
    r"|CUDA_(HOME|PATH|VISIBLE_DEVICES|DEVICE_ORDER|MODULE_LOADING)"
    r"|NVIDIA_(VISIBLE_DEVICES|DRIVER_CAPABILITIES))"
)
_LIST_PACKAGES = """
import importlib.metadata as metadata, sys
print(sys.executable, sys.version, sys.prefix, sys.base_prefix, sep="\\n")
print(*sorted(f"{package.name}=={package.version}" for package in metadata.distributions()))
"""
_SCRIPTS = {
    "System": "date -u; uname -a; cat /etc/os-release; getconf GNU_LIBC_VERSION; nproc; free -m",
    "nvidia-smi": "nvidia-smi; nvidia-smi -L; nvidia-smi --format=csv "
    "--query-gpu=name,driver_version,compute_cap,uuid,pci.bus_id,compute_mode,mig.mode.current",
    "Driver": "ls -ld /dev/nvidia* /dev/nvidia-caps/* /dev/dxg /etc/cdi/* /run/cdi/*; "
    "cat /proc/driver/nvidia/version /proc/driver/nvidia/gpus/*/information",
    "Driver's libraries": "/sbin/ldconfig -p | grep -E 'libcuda[.]|libnvidia'; ls -ld "
    "/usr/local/nvidia/*/* /usr/local/cuda*/compat/* /usr/lib*/libcuda.* /usr/lib/*/libcuda.*",
    "Programs": "for name in nvidia-smi nvidia-ctk nvidia-modprobe nvcc gcc g++ docker podman "
    "newuidmap unshare; do command -v $name || echo no $name; done; nvcc --version; gcc --version",
    "Privileges": "id; grep -E 'Cap|Seccomp|NoNewPrivs' /proc/self/status; ulimit -a; grep -H . "
    "/proc/self/uid_map /proc/self/cgroup /proc/sys/user/max_user_namespaces "
    "/proc/sys/kernel/*unprivileged_userns* /sys/fs/cgroup/cgroup.controllers",
    "File systems": 'df -hT "$SCRATCH" /tmp /dev/shm; grep -E "overlay|cgroup|fuse" '
    "/proc/filesystems; grep -E ' /(proc|sys|dev|tmp| )|nvidia' /proc/mounts | cut -c -200",
    "The engine's libraries": 'cd "$KIT/engine" && ldd bin/* lib/podman/*',
    "Python": '"$PYTHON" -c "$LIST_PACKAGES"',
}


def describe_machine(python, kit, scratch):
    """Return the output of commands that describe this machine, by title."""
    variables = {"PYTHON": python, "KIT": str(kit), "SCRATCH": str(scratch)}
    env = os.environ | variables | {"LIST_PACKAGES": _LIST_PACKAGES}
    with ThreadPoolExecutor(len(_SCRIPTS)) as pool:
        outputs = pool.map(lambda script: _run(["sh", "-c", script], env), _SCRIPTS.values())
        facts = dict(zip(_SCRIPTS, outputs, strict=True))
    names = sorted(filter(_VARIABLES.fullmatch, os.environ))
    facts["Environment variables"] = "\n".join(f"{name}={os.environ[name]}" for name in names)
    return facts


def has_exclusive_gpu():
    """Return whether a GPU allows only one process at a time."""
    return "Exclusive" in _run(["nvidia-smi", "--query-gpu=compute_mode", "--format=csv"])


def choose_scratch_folder():
    """Return the first of the usual temporary folders that can hold images and run programs."""
    default = tempfile.gettempdir()
    for folder in (default, "/tmp", "/var/tmp", "/dev/shm"):
        if not os.access(folder, os.W_OK) or os.statvfs(folder).f_flag & os.ST_NOEXEC:
            continue
        is_unfit = _UNFIT_FILE_SYSTEMS.search(_run(["stat", "-f", "--format=%T", folder]))
        if not is_unfit and shutil.disk_usage(folder).free >= _SCRATCH_BYTES:
            return folder
    return default


def remove_scratch_folder(scratch):
    """Remove the kit's folder, with what its engine left running or mounted when it was stopped."""
    for link in glob.glob("/proc/[0-9]*/exe"):
        with suppress(OSError):
            if Path(link).readlink().is_relative_to(scratch):
                os.kill(int(link.split("/")[2]), signal.SIGKILL)
    mounts = [line.split()[1] for line in Path("/proc/mounts").read_bytes().splitlines()]
    for mount in map(os.fsdecode, reversed(mounts)):
        if Path(mount).is_relative_to(scratch):
            _run(["umount", "--lazy", mount])
    # An overlay's work folder is closed even to its owner.
    _run(["chmod", "-R", "u+rwX", scratch])
    shutil.rmtree(scratch, ignore_errors=True)


def _run(command, env=None):
    # A file, because a program that hangs in the driver would hold a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            subprocess.Popen(command, env=env, stdout=output, stderr=output).wait(_TIMEOUT_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            print(error, file=output)
        output.seek(0)
        return output.read()
