"""The users who run containers in step 3, and what this machine forbids them."""

import json
import os
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import envbuild
from envbuild.engines.embedded_engine import PODMAN_TOOL
from tests.gpu.commands import PROGRAMS, Shell

FORBIDDEN = "This machine forbids"
"""The start of the reason for a skip that the kit's report counts apart from the others."""

# The account `nobody`, which has no subordinate ids.
_NOBODY = 65534
_NAMESPACES = ("--mount", "--ipc", "--uts", "--net", "--pid", "--fork", "--mount-proc")
_MOUNT_OVERLAY = """
cd "$(mktemp -d -p .)" && mkdir lower upper work &&
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay lower
"""
_IMPORT = """
import sys
from envbuild.engines.discovery import find_engine
with find_engine() as engine:
    engine.run_cli("import", *engine._import_flags(), *sys.argv[1:])
"""
_REMOVE_IMAGES = """
from envbuild.engines.discovery import find_engine
with find_engine() as engine:
    engine.run_cli("rmi", "--all", "--force")
"""


@dataclass(frozen=True)
class ContainerUser:
    shell: Shell
    id: int

    def import_image(self, image):
        changes = [f"--change=ENV {name}={value}" for name, value in image.variables.items()]
        self.shell.run(sys.executable, "-c", _IMPORT, *changes, image.archive, image.name)

    def remove_images(self):
        # Once the time is up, the kit removes the whole folder.
        with suppress(pytest.fail.Exception):
            self.shell.run(sys.executable, "-c", _REMOVE_IMAGES)

    @contextmanager
    def skip_if_forbidden(self):
        """Turn a failure into a skip, if the same is denied to this user without envbuild."""
        try:
            yield
        except pytest.fail.Exception:
            unshare = ["unshare", "--map-root-user"] if self.id else ["unshare"]
            trials = {
                "a container's namespaces": [*unshare, *_NAMESPACES, "true"],
                "an overlay mount": [*unshare, "--mount", "sh", "-c", _MOUNT_OVERLAY],
            }
            for what, command in trials.items():
                self._skip_unless_allowed(what, command)
            raise

    def require_devices(self):
        if self.id == 0:
            return
        for node in filter(os.path.exists, ("/dev/nvidiactl", "/dev/nvidia-uvm")):
            self._skip_unless_allowed(f"opening {node}", ["sh", "-c", f"exec 3<>{node}"])

    def _skip_unless_allowed(self, what, command):
        result = self.shell.run(*command, code=None)
        if result.code:
            reason = " ".join(result.stderr.split())
            pytest.skip(f"{FORBIDDEN} {what} to user {self.id}: {reason}")


def create_user(shell, engine, *, as_root):
    """A user with a home and an engine of their own. ``engine`` is the folder of its programs."""
    if as_root and os.geteuid() != 0:
        pytest.skip(f"{FORBIDDEN} root to user {os.geteuid()}")
    user_id = 0 if as_root else os.geteuid() or _NOBODY
    home = shell.folder / str(user_id)
    for name in ("data/tools", "run", "tmp"):
        (home / name).mkdir(parents=True)
    (home / "data/tools" / PODMAN_TOOL).symlink_to(engine)
    env = {name: value for name, value in shell.env.items() if not name.startswith("XDG_")}
    folders = {"HOME": "", "ENVBUILD_HOME": "", "XDG_RUNTIME_DIR": "run", "TMPDIR": "tmp"}
    env |= {name: str(home / folder) for name, folder in folders.items()}
    user = ContainerUser(Shell(env, home), user_id)
    return user if user_id == os.geteuid() else _leave_root(user, engine)


def _leave_root(user, engine):
    shell = user.shell
    if shell.run("unshare", "--mount", "true", code=None).code:
        pytest.skip(f"{FORBIDDEN} a mount namespace, even to root")
    for path in (shell.folder, *shell.folder.glob("*"), shell.folder / "data/tools"):
        os.chown(path, user.id, user.id)
    needed = (sys.prefix, sys.base_prefix, envbuild.__path__[0], engine, shell.folder)
    settings = {
        "id": user.id,
        # As an administrator would, for a user of the GPUs.
        "groups": sorted({node.stat().st_gid for node in Path("/dev").glob("nvidia*")} - {0}),
        "paths": [os.path.realpath(path) for path in needed],
        "scratch": str(shell.folder.parent),
    }
    program = (sys.executable, "-I", "-S", PROGRAMS / "become_user.py", json.dumps(settings))
    shell = shell.with_env(USER="nobody", LOGNAME="nobody")
    return replace(user, shell=replace(shell, prefix=("unshare", "--mount", *program)))
