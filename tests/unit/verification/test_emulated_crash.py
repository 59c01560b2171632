"""A crash under an emulator of Arm is a failure, which names the emulator as a possible cause."""

from envbuild.matrix.causes import Cause
from envbuild.model.certificate import failed_check
from envbuild.model.platform import LINUX_ARM64
from envbuild.verification.emulation import judge_emulated_checks


def test_only_a_crash_names_an_old_qemu_and_both_stay_failures():
    crash = failed_check("import torch", Cause.UNKNOWN, "the process crashed with SIGSEGV")
    wrong = failed_check("torch matmul", Cause.WRONG_RESULT, "the output is off by 1.3")
    judged = judge_emulated_checks([crash, wrong], LINUX_ARM64)
    assert (judged[0].status, "QEMU 10" in judged[0].detail) == ("failed", True)
    assert judged[1] == wrong
