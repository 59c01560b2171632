"""Turn the results of the probes and workloads into a certificate, without running anything."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import structs

from envbuild.compatibility.compiler_needs import describe_lost_features
from envbuild.diagnosis.logs.fix_steps import list_steps_for_cause
from envbuild.matrix.causes import Cause
from envbuild.model.certificate import (
    Certificate,
    Check,
    ImageName,
    Level,
    MachineEvidence,
    VerificationHost,
    skipped_check,
)
from envbuild.model.stack import Stack
from envbuild.model.target import Machine, Target
from envbuild.verification.application_checks import judge_application
from envbuild.verification.audit.audit_image import (
    TARGET_CAUSES,
    ProbeConditions,
    find_supported_targets,
    run_audit,
)
from envbuild.verification.audit.framework_kernels import find_matrix_contradictions
from envbuild.verification.audit.gpu_contents import GpuContents, find_gpu_contents
from envbuild.verification.audit.lock_contents import check_lock_contents
from envbuild.verification.audit.source_builds import describe_networked_builds
from envbuild.verification.emulation import (
    MISSING_INSTRUCTIONS,
    describe_emulation,
    judge_emulated_checks,
    list_skipped_by_emulator,
)
from envbuild.verification.gpu_choice import GpuChoice, is_same_gpu_model
from envbuild.verification.inspected_stack import InspectedStack
from envbuild.verification.levels import (
    explain_missed_level,
    find_level_reached,
    settle_default_level,
)
from envbuild.verification.observations import Observations
from envbuild.verification.package_evidence import list_package_evidence, list_packages_not_run
from envbuild.verification.package_info import PackageInfo
from envbuild.verification.smoke_results import SmokeResults, add_package_workloads, judge_workloads


class VerificationPlan(NamedTuple):
    """The plan for verifying one target: the required level, the GPU to use and the workloads."""

    inspected: InspectedStack
    target: Target
    required: Level
    gpu_choice: GpuChoice
    workloads: Literal["none", "quick", "full"]
    compile_capabilities: Sequence[str]
    """The compute capabilities for which to test a framework's run-time kernel compiler."""
    is_level_chosen: bool = True
    """Whether the user chose ``required``. If not, it is the highest level that seemed possible."""


def build_certificate(
    plan: VerificationPlan,
    observations: Observations,
    image: ImageName,
    host: VerificationHost,
    conditions: ProbeConditions,
) -> Certificate:
    """Judge the results of the probes and workloads, and return the certificate for one target.

    The certificate claims only what the results show, and lists what was not tested.
    """
    inspected = plan.inspected
    stack, matrix = inspected.stack, inspected.matrix
    frameworks = inspected.framework_rows
    gpu = plan.gpu_choice.gpu
    platform = plan.target.image_platform

    lock_check = None
    if inspected.lock:
        lock_check = check_lock_contents(inspected.lock, observations["packages"], matrix)
    application = None
    if lock_check and inspected.application:
        application = judge_application(
            inspected.application, observations["application"], lock_check
        )
        lock_check = application.lock_check
    audit_checks = run_audit(
        inspected, plan.target, plan.compile_capabilities, observations, conditions
    )
    contents = find_gpu_contents(inspected, observations)
    packages = contents.packages
    can_audit = _can_audit(plan, contents, audit_checks)
    if (frameworks or inspected.workloads) and plan.workloads == "none":
        reason = f"the engine emulates {platform.label}"
        smoke = SmokeResults([skipped_check("workloads", reason)], complete=False)
    else:
        smoke = judge_workloads(frameworks, observations, gpu)
        smoke = add_package_workloads(smoke, contents, inspected, observations, gpu)
    if not plan.is_level_chosen:
        required = settle_default_level(
            plan.required, smoke, can_audit=can_audit, on_gpu=gpu is not None
        )
        plan = plan._replace(required=required)
    if host.emulated:
        audit_checks = judge_emulated_checks(audit_checks, platform)
        smoke = smoke._replace(checks=judge_emulated_checks(smoke.checks, platform))
        if list_skipped_by_emulator(audit_checks) and inspected.lock and not plan.is_level_chosen:
            plan = plan._replace(required=Level.BUILT)
    checks = [
        lock_check or skipped_check("lock", "there is none to compare with"),
        *([application.check] if application else []),
        *audit_checks,
        *smoke.checks,
    ]

    audit = audit_checks if can_audit else None
    level = find_level_reached(lock_check, audit, smoke, on_gpu=gpu is not None)
    evidence = list_package_evidence(packages, checks, level, on_gpu=gpu is not None)
    has_failure = any(check.status == "failed" for check in checks)
    if not has_failure and not (level and level.reaches(plan.required)):
        not_run = [row.name for row in evidence if row.evidence not in ("cpu", "gpu")]
        checks.append(
            explain_missed_level(plan.required, frameworks, plan.gpu_choice.problem, audit, not_run)
        )
        has_failure = True

    # The certificate names a GPU only if a workload gave a right answer on it.
    proven_gpu = gpu if any(check.status == "passed" for check in smoke.checks) else None
    gpu_access = None
    if proven_gpu and conditions.is_image and plan.gpu_choice.request:
        gpu_access = plan.gpu_choice.request.method
    serves = None
    is_audit_complete = can_audit and not list_skipped_by_emulator(audit_checks)
    if is_audit_complete and _is_stack_reliable(lock_check, audit_checks):
        serves = find_supported_targets(inspected, observations)
    contradictions = find_matrix_contradictions(stack, inspected.frameworks, observations, matrix)
    not_tested = _list_not_tested(plan, proven_gpu, packages, [*audit_checks, *smoke.checks])
    if host.emulated:
        not_tested.append(describe_emulation(smoke.checks, platform))
    if application:
        not_tested += application.not_tested
    return Certificate(
        schema=1,
        status="failed" if has_failure else "passed",
        level=level,
        required=plan.required,
        image=image,
        stack=stack,
        target=plan.target,
        host=VerificationHost(host.engine, host.emulated, proven_gpu, gpu_access),
        checks=tuple(add_advice(check, stack) for check in checks),
        serves=serves,
        warnings=(*inspected.notes, *contradictions, *_list_failed_gpu_methods(plan.gpu_choice)),
        not_tested=tuple(not_tested),
        targets=_list_evidence(plan, level, proven_gpu),
        packages=evidence or None,
        application=application.code if application else None,
    )


def _can_audit(
    plan: VerificationPlan, contents: GpuContents, audit_checks: Sequence[Check]
) -> bool:
    """Return whether the image has GPU code, so that it can reach the level ``audited``.

    An image that may be meant for the CPU only gets warnings about the CUDA libraries that it
    lacks. It would not work on a GPU, so it cannot reach that level.
    """
    has_compiler = any(each.workload and each.workload.compiles for each in contents.packages)
    if not (plan.inspected.frameworks or contents.binaries or has_compiler):
        return False
    if plan.inspected.is_for_gpu(plan.target):
        return True
    return not any(
        check.cause is Cause.LIBRARY_MISSING and check.name.endswith(" libraries")
        for check in audit_checks
    )


def add_advice(check: Check, stack: Stack) -> Check:
    """Return a failed check with advice added: the fix that ``envbuild diagnose`` would give.

    Any other check is returned unchanged.
    """
    if check.status != "failed" or check.cause is None or check.advice:
        return check
    frameworks = [name for name in stack.frameworks if name in check.name.split()]
    framework = next(iter(frameworks or stack.frameworks), None)
    steps = list_steps_for_cause(check.cause, f"{check.detail}\n{check.output or ''}", framework)
    return structs.replace(check, advice=tuple(steps) or None)


def _is_stack_reliable(lock_check: Check | None, audit_checks: Sequence[Check]) -> bool:
    """Return whether the image can be trusted to have the stack's CUDA and cuDNN versions.

    Only then does the certificate list the GPUs that the image supports. If there is a lock, the
    image must match it. If there is none, the audit must have found no failure, except for failures
    that only say that the image does not fit the target's GPU or driver.
    """
    if lock_check:
        return lock_check.status != "failed"
    return all(check.cause in TARGET_CAUSES for check in audit_checks if check.status == "failed")


def _list_failed_gpu_methods(choice: GpuChoice) -> list[str]:
    """Return a warning for each broken method of passing GPUs, which ``docker run`` might use."""
    if choice.request is None:
        return []
    used = f"The GPU was passed by the method '{choice.request.method}', after another failed."
    return [f"{used} {failure}" for failure in choice.request.failed_attempts]


def _list_evidence(
    plan: VerificationPlan, level: Level | None, proven_gpu: Machine | None
) -> tuple[MachineEvidence, ...]:
    evidence = []
    for machine in plan.target.machines:
        ran_there = (
            machine.gpu
            and proven_gpu
            and is_same_gpu_model(machine, proven_gpu, plan.inspected.matrix)
        )
        if level is Level.GPU and ran_there:
            evidence.append(MachineEvidence(machine, "ran"))
        elif level and level.reaches(Level.AUDITED):
            evidence.append(MachineEvidence(machine, "audited"))
        else:
            evidence.append(MachineEvidence(machine, "none"))
    return tuple(evidence)


def _list_not_tested(
    plan: VerificationPlan,
    proven_gpu: Machine | None,
    packages: Sequence[PackageInfo],
    checks: Sequence[Check],
) -> list[str]:
    """Return a sentence for each thing that a reader might wrongly assume was tested.

    ``proven_gpu`` is the GPU on which a workload passed, or None if there is no such GPU.
    """
    frameworks = plan.inspected.framework_rows
    has_gpu_code = bool(frameworks or packages)
    if has_gpu_code:
        lines = _list_gpus_not_run(plan, proven_gpu)
    else:
        lines = ["Anything on a GPU: the image has no framework or GPU package."]
    lines += list_packages_not_run(packages, checks)
    for check in checks:
        if check.status == "warning" and check.cause is Cause.DRIVER_UNAVAILABLE:
            lines.append(f"The check '{check.name}': it needs a driver.")
    for name in list_skipped_by_emulator(checks):
        lines.append(f"The check '{name}': {MISSING_INSTRUCTIONS}.")
    if plan.inspected.lock:
        lines += [f"{text}." for text in describe_networked_builds(plan.inspected.lock)]
        lost = describe_lost_features(plan.inspected.lock, plan.inspected.matrix)
        if lost:
            lines.append(f"What needs a compiler, which the image leaves out: {lost}.")
    for framework in frameworks:
        if framework.licence_variable:
            lines.append(
                f"Starting {framework.name}. To try it, set {framework.licence_variable} and run: "
                "envbuild run IMAGE -- python /opt/envbuild/workloads"
            )
    if has_gpu_code and not plan.target.capabilities and proven_gpu is None:
        lines.append("Whether it has kernels for your GPU: name that with --gpu.")
    if plan.workloads == "quick" and any(framework.cpu_mode for framework in frameworks):
        lines.append("The slow workloads (--workloads full).")
    return lines


def _list_gpus_not_run(plan: VerificationPlan, proven_gpu: Machine | None) -> list[str]:
    choice = plan.gpu_choice
    if proven_gpu is None:
        if choice.problem:
            reason = choice.problem.message
        elif choice.gpu:
            reason = f"no workload passed on the {choice.gpu}"
        else:
            reason = "no workload was run"
        return [f"Running on a GPU: {reason}."]
    lines = []
    for machine in plan.target.machines:
        if not is_same_gpu_model(machine, proven_gpu, plan.inspected.matrix):
            where = f"on the {machine}" if machine.gpu else f"under driver {machine.driver}"
            lines.append(f"Running {where}: it was only audited.")
    if choice.other_gpus:
        lines.append(f"More than one of this machine's {choice.other_gpus + 1} GPUs.")
    return lines
