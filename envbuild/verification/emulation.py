"""Tell a fault of the image from a limit of the emulator that runs it, as on Apple silicon."""

import re
from collections.abc import Sequence

from msgspec import structs

from envbuild.matrix.causes import Cause
from envbuild.model.certificate import Check, skipped_check
from envbuild.model.platform import LINUX_AMD64, Platform

MISSING_INSTRUCTIONS = "the emulated processor lacks instructions that it uses, such as AVX"
_OLD_QEMU_ADVICE = (
    "The emulator may be to blame: torch crashes under QEMU 7.2, and runs under QEMU 10."
)

# TensorFlow and JAX test for the instructions when they are imported. Others just crash.
_LACKS_INSTRUCTIONS = re.compile(
    r"compiled to use \S+ instructions, but these aren't available"
    r"|built using AVX instructions|crashed with SIGILL|\(Illegal instruction\)"
)


def judge_emulated_checks(checks: Sequence[Check], platform: Platform) -> list[Check]:
    """Return checks that ran under emulation, with those that lacked instructions as skipped.

    This applies only to x86-64. No aarch64 wheel is known to need an instruction that QEMU lacks,
    so there an illegal instruction is the image's fault. So is a wrong result, on any platform.
    A crash on aarch64 stays a failure too, but says that an old QEMU may be to blame.
    """
    if platform != LINUX_AMD64:
        return [_add_crash_advice(check) for check in checks]
    judged = []
    for check in checks:
        messages = f"{check.detail}\n{check.output or ''}"
        may_be_excused = (
            check.status in ("failed", "warning") and check.cause is not Cause.WRONG_RESULT
        )
        if may_be_excused and _LACKS_INSTRUCTIONS.search(messages):
            skipped = skipped_check(check.name, MISSING_INSTRUCTIONS)
            judged.append(structs.replace(skipped, output=check.output))
        else:
            judged.append(check)
    return judged


def _add_crash_advice(check: Check) -> Check:
    if "crashed with SIGSEGV" not in check.detail:
        return check
    return structs.replace(check, detail=f"{check.detail.rstrip('.')}. {_OLD_QEMU_ADVICE}")


def describe_emulation(checks: Sequence[Check], platform: Platform) -> str:
    """Return a sentence on what ran under emulation, given the workloads' checks."""
    has_run = any(check.status != "skipped" for check in checks)
    parts = "the audit and the workloads" if has_run else "the audit"
    return f"Running on a real {platform.label} processor: {parts} ran under emulation."


def list_skipped_by_emulator(checks: Sequence[Check]) -> list[str]:
    """Return the names of the checks that ``judge_emulated_checks`` turned into skipped ones."""
    return [check.name for check in checks if check.detail == MISSING_INSTRUCTIONS]
