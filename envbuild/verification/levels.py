"""Decide which level (built, audited, cpu or gpu) is required, and which level was reached."""

from collections.abc import Sequence

from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.schema import Framework
from envbuild.model.certificate import Check, Level, failed_check
from envbuild.verification.package_info import PackageWorkload
from envbuild.verification.smoke_results import SmokeResults


def choose_default_level(
    frameworks: Sequence[Framework],
    workloads: Sequence[PackageWorkload] = (),
    *,
    target_on_host: bool,
    emulated: bool,
) -> Level:
    """Return the level to require by default: the highest that can be reached on this machine.

    ``workloads`` are those of the GPU packages. ``target_on_host`` says whether this machine has
    the target's GPUs and driver. ``emulated`` says whether the engine has to emulate the image's
    processor. ``settle_default_level`` corrects the result once the checks have run.
    """
    if any(framework.licence_variable for framework in frameworks):
        return Level.BUILT
    if not (frameworks or workloads):
        return Level.AUDITED
    if target_on_host:
        return Level.GPU
    has_cpu_mode = all(framework.cpu_mode for framework in frameworks)
    has_cpu_mode = has_cpu_mode and all(workload.cpu_mode for workload in workloads)
    return Level.CPU if has_cpu_mode and not emulated else Level.AUDITED


def settle_default_level(
    planned: Level, smoke: SmokeResults, *, can_audit: bool, on_gpu: bool
) -> Level:
    """Lower the level that is required by default, if the checks show that it is out of reach.

    That is so if the image has no GPU code to audit, or a package has no workload that can run. A
    GPU that should have been used and was not is a failure, and lowers nothing.
    """
    if not can_audit:
        return Level.BUILT
    if smoke.has_gap and planned.reaches(Level.CPU) and (on_gpu or planned is Level.CPU):
        return Level.AUDITED
    return planned


def find_level_reached(
    lock_check: Check | None,
    audit_checks: Sequence[Check] | None,
    smoke: SmokeResults,
    *,
    on_gpu: bool,
) -> Level | None:
    """Return the highest level reached. A level needs its own checks and all lower ones to pass.

    Return None if no level is reached. ``audit_checks`` is None for an image with no GPU code to
    audit, which cannot get beyond ``built``. ``lock_check`` is None for an image with no lock. Such
    an image cannot be ``built``, so its lowest level is ``audited``.
    """
    if lock_check and lock_check.status == "failed":
        return None
    if audit_checks is None or any(check.status in ("failed", "skipped") for check in audit_checks):
        return Level.BUILT if lock_check else None
    if not smoke.complete:
        return Level.AUDITED
    return Level.GPU if on_gpu else Level.CPU


def explain_missed_level(
    required: Level,
    frameworks: Sequence[Framework],
    gpu_problem: Problem | None,
    audit_checks: Sequence[Check] | None,
    packages_not_run: Sequence[str],
) -> Check:
    """Return a failed check that says why the required level was not reached.

    This is for a run in which no check failed, such as when ``gpu`` is required but there is no
    GPU. ``audit_checks`` is None for an image with no GPU code to audit.
    """
    name = f"level {required}"
    if audit_checks is None:
        return failed_check(name, Cause.UNKNOWN, "the image has nothing that can use a GPU")
    for framework in frameworks:
        if framework.licence_variable:
            return failed_check(
                name, Cause.UNKNOWN, f"{framework.name} does not start without its licence"
            )
    for check in audit_checks:
        if check.status == "skipped":
            return failed_check(name, Cause.UNKNOWN, f"'{check.name}' was skipped: {check.detail}")
    if gpu_problem:
        if required is Level.GPU:
            return failed_check(name, gpu_problem.cause, gpu_problem.message)
        for framework in frameworks:
            if not framework.cpu_mode:
                detail = f"{framework.name} has no CPU mode, and {gpu_problem.message}"
                return failed_check(name, gpu_problem.cause, detail)
    if packages_not_run:
        detail = f"no workload could run for {', '.join(packages_not_run)}"
        return failed_check(name, gpu_problem.cause if gpu_problem else Cause.UNKNOWN, detail)
    return failed_check(name, Cause.UNKNOWN, "a mandatory workload was skipped")
