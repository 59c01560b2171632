"""A private Podman, installed from conda-forge and kept within envbuild's own folder."""

import json
import os
import platform
import resource
import shutil
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

from envbuild.engines import conda_tools
from envbuild.engines.podman_engine import Podman
from envbuild.indexes.settings import Sources
from envbuild.util import home
from envbuild.util.errors import UnavailableError
from envbuild.util.process import capture
from envbuild.util.progress import Progress

TOOL = "podman"
# runc, because crun refuses machines that mix both versions of cgroups.
_SPECS = ("podman >=5.8,<6", "runc")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# The socket of Podman's port forwarder, within the engine's folder, and Linux's limit on its path.
_PORT_SOCKET = "run/libpod/rootlessport0123456789/.bp.sock"
_MAX_SOCKET_PATH = 107
_SPECIAL_IN_OVERLAY = ",:\\"


class Embedded(Podman):
    # A bridge would take firewall rules, and envbuild changes nothing outside its folder.
    has_bridge = False

    def __init__(self, sources: Sources, progress: Progress) -> None:
        check_machine()
        _check_storage_path(home.data_dir())
        self._prefix = conda_tools.install(TOOL, _SPECS, sources, progress)
        with home.exclusive("embedded-settings", Progress()):
            env = _configure(self._prefix, home.data_dir("engine"))
        super().__init__("embedded", str(self._prefix / "bin/podman"), env)

    def _policy_flags(self) -> list[str]:
        return [f"--signature-policy={self._prefix / 'etc/containers/policy.json'}"]

    def _build_variables(self) -> dict[str, str]:
        # Storing a layer passes it from one goroutine to the next in small pieces, each waiting for
        # the other. On two cores, one thread took a fifth less time than two.
        return {"GOMAXPROCS": "1"}

    def _others_containers(self) -> None:
        return None

    @cached_property
    def _build_tmp(self) -> Path:
        return Path(self.env["TMPDIR"])

    @property
    def _runtime(self) -> str:
        return str(self._prefix / "bin/runc")

    def _copying_layers(self) -> AbstractContextManager[None]:
        return home.shared(self._builds, self._end_steps)

    def _remove_leftovers(self) -> None:
        self._end_steps()
        self._remove_build_containers(None)

    def network_flags(self, ports: Sequence[str]) -> list[str]:
        if ports:
            check_port_socket(home.data_dir("engine"))
        network = "slirp4netns" if ports else "host"
        return [f"--network={network}", *super().network_flags(ports)]

    def prune_all_builds(self, marker: str) -> None:
        # Nothing else builds in this store.
        self.call("image", "prune", "--force")
        home.if_alone(self._builds, self._remove_unused_layers)

    def _remove_unused_layers(self) -> None:
        """A build that ends between storing a layer and naming it leaves one that no image has."""
        capture([*self.command, "system", "check", "--quick", "--repair", "--max=0s"], self.env)


def check_machine() -> None:
    instead = "Install Docker or Podman, and start it."
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise UnavailableError("The embedded engine runs only on x86-64 Linux.", instead)
    if os.geteuid() != 0 and not shutil.which("newuidmap"):
        raise UnavailableError(
            "Without root, the embedded engine needs the newuidmap program.",
            "Ask for the uidmap package (shadow-utils on Fedora), or for access to Docker.",
        )


def _check_storage_path(folder: Path) -> None:
    """Podman resolves every link to its storage, and hands the path to overlayfs unescaped."""
    real = str(folder.resolve())
    if found := next((character for character in _SPECIAL_IN_OVERLAY if character in real), None):
        raise UnavailableError(
            f"The embedded engine cannot keep images in {real}: "
            f"its overlay file system does not allow '{found}' in that path.",
            "Set ENVBUILD_HOME to a folder with no comma, colon or backslash, or use Docker.",
        )


def check_port_socket(state: Path) -> None:
    """Where the path is too long, the forwarder reports nothing and Podman waits for ever."""
    if (excess := len(os.fsencode(state / _PORT_SOCKET)) - _MAX_SOCKET_PATH) > 0:
        raise UnavailableError(
            f"The embedded engine cannot publish ports from {state}: "
            f"that path is {excess} byte{'s' * (excess > 1)} too long for a socket.",
            "Leave -p out, and the container shares this machine's ports. "
            "Or set ENVBUILD_HOME to a shorter folder.",
        )


def _configure(prefix: Path, state: Path) -> dict[str, str]:
    """Write Podman's settings, and return the environment that makes it read only those."""
    run = state / "run"
    # Podman expects a reboot to empty this folder, and will not start if it finds otherwise.
    boot, seen = _BOOT_ID.read_bytes(), state / "boot-id"
    if not seen.exists():
        for name in ("run", "tmp", "networks", "storage", "containers.conf", "storage.conf"):
            home.refuse_foreign(state / name)
    if not seen.exists() or seen.read_bytes() != boot:
        shutil.rmtree(run, ignore_errors=True)
        home.write_atomic(seen, boot)
    for folder in (run, state / "tmp", state / "networks"):
        folder.mkdir(exist_ok=True)
    limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    files: dict[str, dict[str, dict[str, object]]] = {
        "containers.conf": {
            "containers": {
                # Podman's defaults can exceed what this process may grant.
                "default_ulimits": [_ulimit(name, kind) for name, kind in limits.items()],
                "log_driver": "k8s-file",
                "pids_limit": 0,
                "seccomp_profile": prefix / "share/containers/seccomp.json",
            },
            "network": {"network_backend": "netavark", "network_config_dir": state / "networks"},
            "engine": {
                "runtime": "runc",
                "cgroup_manager": "cgroupfs",
                "events_logger": "none",
                "lock_type": "file",
                "conmon_path": [prefix / "bin/conmon"],
                "helper_binaries_dir": [prefix / part for part in _HELPERS],
                "tmp_dir": run / "libpod",
                "image_copy_tmp_dir": state / "tmp",
            },
            "engine.runtimes": {"runc": [prefix / "bin/runc"]},
        },
        "storage.conf": {
            "storage": {
                "driver": "overlay",
                "graphroot": state / "storage",
                "rootless_storage_path": state / "storage",
                "runroot": run / "storage",
            }
        },
    }
    for name, sections in files.items():
        home.write_atomic(state / name, _toml(sections))
    foreign = ("CONTAINER_HOST", "CONTAINER_CONNECTION", "STORAGE_DRIVER", "STORAGE_OPTS")
    return {name: value for name, value in os.environ.items() if name not in foreign} | {
        "CONTAINERS_CONF": str(state / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(state / "storage.conf"),
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
        "TMPDIR": str(state / "tmp"),
    }


_HELPERS = ("bin", "lib/podman", "libexec/podman")


def _ulimit(name: str, kind: int) -> str:
    hard = resource.getrlimit(kind)[1]
    value = 2**20 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
    return f"{name}={value}:{value}"


def _toml(sections: dict[str, dict[str, object]]) -> bytes:
    lines = []
    for section, values in sections.items():
        lines.append(f"[{section}]")
        lines += [
            f"{k} = {json.dumps(v, default=str, ensure_ascii=False)}" for k, v in values.items()
        ]
    return "".join(f"{line}\n" for line in lines).encode()
