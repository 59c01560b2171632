"""Define ``ImageSuggestion``, and the sentences that explain any suggested command."""

from typing import NamedTuple

from envbuild.diagnosis.logs.logged_stack import LoggedStack
from envbuild.matrix.causes import Cause
from envbuild.model.target import Target

DRIVER_CAUSES = (Cause.DRIVER_TOO_OLD, Cause.PTX_TOO_NEW)
RELEASE_CAUSES = (*DRIVER_CAUSES, Cause.ARCH_UNSUPPORTED)
"""The causes that a clean installation of the same build would not fix."""


class ImageSuggestion(NamedTuple):
    """A command that builds a working image, and its explanation. Either may be missing."""

    explanation: str | None = None
    """What the command builds, or why there is no command."""
    command: str | None = None


def knows_driver(target: Target) -> bool:
    """Return whether the driver of every machine in the target is known."""
    return bool(target.machines) and all(machine.driver for machine in target.machines)


def find_missing_fact(cause: Cause, target: Target) -> str | None:
    """Return "GPU" or "driver" if that is the cause and is unknown. Any stack would be a guess."""
    if cause in DRIVER_CAUSES and not knows_driver(target):
        return "driver"
    if cause is Cause.ARCH_UNSUPPORTED and not target.capabilities:
        return "GPU"
    return None


def explain_missing_fact(missing: str) -> str:
    """Tell the user to run the command on the machine that failed, where envbuild detects it."""
    return (
        f"The log does not name the {missing}. Run the command below on the machine that failed, "
        f"where envbuild detects it, or give --{missing.lower()} to diagnose."
    )


def ask_for_target_flags(target: Target) -> list[str]:
    """Return a sentence that asks for ``--gpu`` or ``--driver``, if either is unknown."""
    missing_flags = []
    if not target.capabilities:
        missing_flags.append("--gpu")
    if not knows_driver(target):
        missing_flags.append("--driver")
    if not missing_flags:
        return []
    return [f"Give diagnose {' and '.join(missing_flags)} to fit it to the machine that failed."]


def mention_wsl(logged: LoggedStack) -> list[str]:
    """Return a sentence on how to run the image, if the log is from Windows."""
    return ["It is a Linux image: on Windows, run it under WSL 2."] if logged.is_windows else []
