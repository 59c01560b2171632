"""Tell a fault of the image from a limit of the emulator that runs it, as on Apple silicon."""

import re
from collections.abc import Sequence

from msgspec import structs

from envbuild.model.certificate import Check, skipped_check

MISSING_INSTRUCTIONS = "the emulated processor lacks instructions that it uses, such as AVX"

# TensorFlow and JAX test for the instructions when they are imported. Others just crash.
_LACKS_INSTRUCTIONS = re.compile(
    r"compiled to use \S+ instructions, but these aren't available"
    r"|built using AVX instructions|crashed with SIGILL|\(Illegal instruction\)"
)


def skip_emulator_failures(checks: Sequence[Check]) -> list[Check]:
    """Return checks that ran under emulation, with those that lacked instructions as skipped."""
    judged = []
    for check in checks:
        messages = f"{check.detail}\n{check.output or ''}"
        if check.status in ("failed", "warning") and _LACKS_INSTRUCTIONS.search(messages):
            skipped = skipped_check(check.name, MISSING_INSTRUCTIONS)
            judged.append(structs.replace(skipped, output=check.output))
        else:
            judged.append(check)
    return judged


def list_skipped_by_emulator(checks: Sequence[Check]) -> list[str]:
    """Return the names of the checks that ``skip_emulator_failures`` turned into skipped ones."""
    return [check.name for check in checks if check.detail == MISSING_INSTRUCTIONS]
