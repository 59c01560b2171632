"""envbuild as a user who is not root, and who has no engine and no subordinate ids.

The account exists only as a number. What it sees of this machine is changed with private mounts.
"""

import os
import shlex
import shutil
import stat
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support import daemons
from tests.support.user import User

UID = 54017
NAME = "ada"
BECOME_USER = ("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups")
REPOSITORY = Path(__file__).resolve().parents[2]

_ABSENT_PROGRAMS = ("docker", "podman", "newuidmap", "newgidmap", "fuse-overlayfs", "sudo")
_KEPT_VARIABLES = ("SSL_", "REQUESTS_", "PIP_", "UV_", "CONDA_", "HTTP", "NO_PROXY")


def account_variables(home):
    """A login's variables, with this machine's package sources."""
    env = {k: v for k, v in os.environ.items() if k.upper().startswith(_KEPT_VARIABLES)}
    return env | {
        "ENVBUILD_MIRRORS_ONLY": "1",
        "HOME": str(home),
        "LANG": "C.UTF-8",
        "USER": NAME,
        # As in a batch job, which inherits the variable from a login on another machine.
        "XDG_RUNTIME_DIR": f"/run/user/{UID}",
    }


@contextmanager
def new_home():
    """The account's home, with the empty folder ``work``."""
    daemons.need(os.geteuid() == 0, "root, to act as another user")
    with daemons.short_folder() as folder:
        folder.chmod(0o755)
        home = folder / NAME
        for path in (home, home / "work"):
            path.mkdir()
            os.chown(path, UID, UID)
        yield home


@contextmanager
def ordinary_account():
    with new_home() as home:
        programs = home.parent / "bin"
        programs.mkdir()
        for program in Path("/usr/bin").iterdir():
            if program.name not in _ABSENT_PROGRAMS:
                (programs / program.name).symlink_to(program)
        script = _reveal([REPOSITORY, Path(sys.prefix), Path(sys.base_prefix)], home.parent)
        if os.path.exists("/etc/subuid"):
            # Ubuntu gives every account a range, which is of no use without newuidmap.
            (home.parent / "subuid").write_text(f"{NAME}:200000:65536\n")
            script += [f"mount --bind {home.parent}/subuid /etc/sub{kind}id" for kind in "ug"]
        launcher = (shutil.which("unshare"), "--mount", "sh", "-ec")
        launcher += ("\n".join([*script, 'exec "$@"']), "sh", *BECOME_USER)
        env = account_variables(home) | {"PATH": str(programs)}
        yield User(env, home / "work", program=(*launcher, sys.executable, "-m", "envbuild"))


def _reveal(folders, spare_folder):
    """Shell commands that let anyone reach these folders, even from inside root's home."""
    save, hide, restore = [], {}, []
    for number, folder in enumerate(folders):
        closed = [p for p in folder.parents if not p.stat().st_mode & stat.S_IXOTH]
        if closed:
            spare, target = spare_folder / f"revealed-{number}", shlex.quote(str(folder))
            spare.mkdir()
            save.append(f"mount --bind {target} {spare}")
            hide[closed[-1]] = f"mount -t tmpfs -o mode=755 tmpfs {shlex.quote(str(closed[-1]))}"
            restore.append(f"mkdir -p {target}; mount --move {spare} {target}")
    return [*save, *hide.values(), *restore]


def processes_of(user):
    """The command lines of the live processes that have this user's home."""
    variable = f"HOME={user.env['HOME']}".encode()
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if variable in (process / "environ").read_bytes().split(b"\0"):
                found.append((process / "cmdline").read_text().replace("\0", " "))
    return found
