"""Deciding which level the observations earn."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from envbuild.matrix.causes import Cause
from envbuild.matrix.schema import Framework
from envbuild.model.certificate import (
    Certificate,
    Check,
    Evidence,
    Host,
    ImageName,
    Level,
    failed,
    skipped,
)
from envbuild.model.target import Machine, Target
from envbuild.verification import gpu_choice as device
from envbuild.verification.audit import audit_image, framework_kernels, source_builds
from envbuild.verification.audit.lock_contents import check_contents
from envbuild.verification.inspected_stack import Environment
from envbuild.verification.observations import Observations, advised
from envbuild.verification.smoke_results import Smoke, smoke

_OF_THE_TARGET = {
    Cause.ARCH_UNSUPPORTED,
    Cause.DRIVER_MISMATCH,
    Cause.DRIVER_TOO_OLD,
    Cause.PTX_TOO_NEW,
}


class Trial(NamedTuple):
    """What is to be checked, and with what."""

    env: Environment
    target: Target
    required: Level
    device: device.Device
    workloads: Literal["none", "quick", "full"]
    capabilities: Sequence[str]
    """What a framework's own compiler is tried on."""


def conclude(
    trial: Trial, seen: Observations, image: ImageName, host: Host, setting: audit_image.Setting
) -> Certificate:
    """The certificate that these observations earn."""
    env, gpu, frameworks = trial.env, trial.device.gpu, trial.env.frameworks
    contents = check_contents(env.lock, seen["packages"]) if env.lock else None
    audited = audit_image.audit(env, trial.target, trial.capabilities, seen, setting)
    if frameworks and trial.workloads == "none":
        ran = Smoke([skipped("workloads", "the engine emulates x86-64")], False)
    else:
        ran = smoke(frameworks, seen, gpu)
    level = level_reached(contents, audited if frameworks else None, ran, gpu is not None)
    checks = [contents or skipped("lock", "there is none to compare with"), *audited, *ran.checks]
    if not (level and level.reaches(trial.required)) and not _any_failed(checks):
        checks.append(_shortfall(trial.required, frameworks, trial.device, audited))
    used = gpu if any(check.status == "passed" for check in ran.checks) else None
    request = trial.device.request if used and setting.is_image else None
    # What it serves rests on its CUDA and cuDNN being known, as well as on the kernels.
    faults = {check.cause for check in audited if check.status == "failed"}
    trusted = contents.status != "failed" if contents else faults <= _OF_THE_TARGET
    return Certificate(
        schema=1,
        status="failed" if _any_failed(checks) else "passed",
        level=level,
        required=trial.required,
        image=image,
        stack=env.stack,
        target=trial.target,
        host=Host(host.engine, host.emulated, used, request.method if request else None),
        checks=tuple(advised(check, env.stack) for check in checks),
        serves=audit_image.observed_reach(env, seen) if trusted else None,
        warnings=(
            *env.notes,
            *dict.fromkeys(framework_kernels.contradictions(env.stack, env.subjects, seen)),
        ),
        not_tested=tuple(_not_tested(trial, frameworks, used, audited)),
        targets=tuple(_evidence(machine, level, used) for machine in trial.target.machines),
    )


def _evidence(machine: Machine, level: Level | None, used: Machine | None) -> Evidence:
    if level is Level.GPU and used and machine.gpu and device.is_same_gpu_model(machine, used):
        return Evidence(machine, "ran")
    return Evidence(machine, "audited" if level and level.reaches(Level.AUDITED) else "none")


def level_reached(
    contents: Check | None, audited: Sequence[Check] | None, ran: Smoke, on_gpu: bool
) -> Level | None:
    """The highest level whose checks, and those of all below it, hold.

    An image with no framework has nothing to audit, and so stops at ``built``. One with no lock
    has no level below ``audited``.
    """
    if contents and contents.status == "failed":
        return None
    if audited is None or any(check.status in ("failed", "skipped") for check in audited):
        return Level.BUILT if contents else None
    if not ran.complete:
        return Level.AUDITED
    return Level.GPU if on_gpu else Level.CPU


def _any_failed(checks: Sequence[Check]) -> bool:
    return any(check.status == "failed" for check in checks)


def default_level(frameworks: Sequence[Framework], own_gpu: bool, emulated: bool) -> Level:
    """The highest level that the stack can reach here."""
    if not frameworks or any(framework.licence_variable for framework in frameworks):
        return Level.BUILT
    if own_gpu:
        return Level.GPU
    has_cpu_mode = all(framework.cpu_mode for framework in frameworks)
    return Level.CPU if has_cpu_mode and not emulated else Level.AUDITED


def _shortfall(
    required: Level, frameworks: Sequence[Framework], found: device.Device, audited: Sequence[Check]
) -> Check:
    name = f"level {required}"
    gpu_only = [framework.name for framework in frameworks if not framework.cpu_mode]
    if not frameworks:
        return failed(name, Cause.UNKNOWN, "the image has no framework to audit or to run")
    if licensed := [framework.name for framework in frameworks if framework.licence_variable]:
        return failed(name, Cause.UNKNOWN, f"{licensed[0]} does not start without its licence")
    if undone := next((check for check in audited if check.status == "skipped"), None):
        return failed(name, Cause.UNKNOWN, f"'{undone.name}' was skipped: {undone.detail}")
    if found.problem and (required is Level.GPU or gpu_only):
        start = "" if required is Level.GPU else f"{gpu_only[0]} has no CPU mode, and "
        return failed(name, found.problem.cause, f"{start}{found.problem.message}")
    return failed(name, Cause.UNKNOWN, "a mandatory workload was skipped")


def _not_tested(
    trial: Trial, frameworks: Sequence[Framework], used: Machine | None, audited: Sequence[Check]
) -> list[str]:
    lines = [
        f"The check '{check.name}': it needs a driver."
        for check in audited
        if check.status == "warning" and check.cause is Cause.DRIVER_UNAVAILABLE
    ]
    lines += (
        [f"{text}." for text in source_builds.not_covered(trial.env.lock)] if trial.env.lock else []
    )
    if not frameworks:
        return ["Anything on a GPU: the image has no GPU framework.", *lines]
    lines = [*_not_run(trial, used), *lines]
    lines += [
        f"Starting {framework.name}. To try it, set {framework.licence_variable} and run: "
        "envbuild run IMAGE -- python /opt/envbuild/workloads"
        for framework in frameworks
        if framework.licence_variable
    ]
    if not trial.target.capabilities and used is None:
        lines.append("Whether it has kernels for your GPU: name that with --gpu.")
    if trial.workloads == "quick" and any(framework.cpu_mode for framework in frameworks):
        lines.append("The slow workloads (--workloads full).")
    return lines


def _not_run(trial: Trial, used: Machine | None) -> list[str]:
    found = trial.device
    if used is None:
        reason = f"no workload passed on the {found.gpu}" if found.gpu else "no workload was run"
        return [f"Running on a GPU: {found.problem.message if found.problem else reason}."]
    lines = [
        f"Running {f'on the {m}' if m.gpu else f'under driver {m.driver}'}: it was only audited."
        for m in trial.target.machines
        if not device.is_same_gpu_model(m, used)
    ]
    if found.others:
        lines.append(f"More than one of this machine's {found.others + 1} GPUs.")
    return lines
