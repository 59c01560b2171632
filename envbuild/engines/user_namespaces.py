"""Check that this user may create the user namespace in which a rootless Podman runs."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from envbuild.util.errors import UnavailableError
from envbuild.util.process import last_line, run_captured

_KERNEL_SETTINGS = Path("/proc/sys")
# Each is a kernel setting, the value that forbids user namespaces, and a value that allows them.
_SWITCHES = (
    ("user.max_user_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
)
_OTHER_ENGINES = "Or use Docker: join the docker group, or set DOCKER_HOST."


def check_user_namespaces() -> None:
    """Raise ``UnavailableError`` if the kernel would not let Podman set up a container.

    The kernel's settings do not tell, since seccomp and security modules can also refuse. So this
    creates a namespace and changes a mount in it. AppArmor allows the first, but not the second.
    """
    if not shutil.which("unshare"):
        return
    if os.geteuid() == 0 and run_captured(["unshare", "--mount", "true"]).returncode == 0:
        return
    trial = run_captured(["unshare", "--user", "--map-root-user", "--mount", "true"])
    if trial.returncode != 0:
        raise explain_refusal(last_line(trial.stderr))


def explain_refusal(reason: str, settings: Path = _KERNEL_SETTINGS) -> UnavailableError:
    """Return the error for a refused user namespace, with the setting that would allow one."""
    problem = "Podman needs a user namespace, and this machine does not let you create one"
    for name, forbidding, allowing in _SWITCHES:
        if _read_setting(settings, name) != forbidding:
            continue
        hint = (
            f"An administrator can allow it with `sudo sysctl -w {name}={allowing}`, "
            "and keep that after a reboot with the same setting in /etc/sysctl.d/60-userns.conf."
        )
        if "apparmor" in name:
            hint += " Or they can run `sudo apt install podman uidmap`: AppArmor allows that copy."
        return UnavailableError(f"{problem}: {name} is {forbidding}.", f"{hint} {_OTHER_ENGINES}")
    return UnavailableError(
        f"{problem} ({reason}).",
        "A container or a chroot usually forbids it. Run envbuild outside, or start the container "
        f"with --privileged. {_OTHER_ENGINES}",
    )


def _read_setting(settings: Path, name: str) -> str | None:
    with suppress(OSError):
        return settings.joinpath(*name.split(".")).read_text().strip()
    return None
