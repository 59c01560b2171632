"""Turn the workloads' results into checks, which decide the levels ``cpu`` and ``gpu``."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from envbuild.matrix.causes import Cause
from envbuild.matrix.schema import Framework
from envbuild.matrix.tables import Matrix
from envbuild.model.certificate import Check, failed_check, passed_check, skipped_check
from envbuild.model.target import Machine
from envbuild.verification.audit.gpu_contents import GpuContents
from envbuild.verification.inspected_stack import InspectedStack
from envbuild.verification.observations import JobResult, Observations
from envbuild.verification.package_info import PackageInfo

_PROBE_NAMES = ("import", "kernels", "extensions")


class SmokeResults(NamedTuple):
    """One check for each workload, and whether they are enough for the level ``cpu`` or ``gpu``."""

    checks: list[Check]
    complete: bool
    """Whether every mandatory workload passed on the chosen device, and no workload failed."""
    has_gap: bool = False
    """Whether they are not enough only because a GPU package has no workload that can run here."""


def judge_workloads(
    frameworks: Sequence[Framework], observations: Observations, gpu: Machine | None
) -> SmokeResults:
    """Turn each workload's result into a check, which fails if it ran on the wrong device.

    The right device is ``gpu``, or the CPU if ``gpu`` is None.
    """
    checks: list[Check] = []
    complete = bool(frameworks)
    for framework in frameworks:
        results = _judge_framework_workloads(framework, observations, gpu)
        checks += results.checks
        complete = complete and results.complete
    return SmokeResults(checks, complete)


def add_package_workloads(
    smoke: SmokeResults,
    contents: GpuContents,
    inspected: InspectedStack,
    observations: Observations,
    gpu: Machine | None,
) -> SmokeResults:
    """Add the workloads of the GPU packages to the results of the frameworks' workloads.

    On a GPU, it is enough that a workload passed and none failed. A framework's result on the CPU
    says nothing about a package's kernels, so there every package that has a workload must pass it.
    A package of the compatibility matrix that has none keeps the image from that level.
    """
    checks = []
    not_run = []
    for package in contents.packages:
        if package.workload:
            check = _check_workload(observations[f"{package.workload.name} workload"], gpu)
            checks.append(structs.replace(check, name=f"{package.name} workload"))
            if check.status == "skipped":
                not_run.append(package)
        elif _needs_own_evidence(package, contents, inspected.matrix):
            not_run.append(package)

    statuses = {check.status for check in checks}
    checks = smoke.checks + checks
    if "failed" in statuses or (inspected.frameworks and not smoke.complete):
        return SmokeResults(checks, complete=False)
    has_passed = smoke.complete or "passed" in statuses
    has_gap = not has_passed or (gpu is None and bool(not_run))
    return SmokeResults(checks, complete=not has_gap, has_gap=has_gap)


def _needs_own_evidence(package: PackageInfo, contents: GpuContents, matrix: Matrix) -> bool:
    row = matrix.package_named(package.name)
    if row is None or "kernels" in row.optional:
        return False
    # faster-whisper has no GPU code of its own, so CTranslate2's result speaks for it.
    return package.name in contents.binaries or (
        package.is_requested and row.kernels != "dependency"
    )


def _judge_framework_workloads(
    framework: Framework, observations: Observations, gpu: Machine | None
) -> SmokeResults:
    prefix = f"{framework.name} "
    import_result = observations[prefix + "import"]
    if import_result.status != "passed":
        return SmokeResults(
            [skipped_check(prefix + "workloads", "the framework does not import")], False
        )
    if gpu is None and not framework.cpu_mode:
        reason = f"{framework.name} has no CPU mode"
        return SmokeResults([skipped_check(prefix + "workloads", reason)], False)

    mandatory = framework.workloads.mandatory
    if gpu:
        mandatory += framework.workloads.mandatory_on_gpu
    started = []
    for job in observations.results:
        name = job.removeprefix(prefix)
        # A name with a second space, such as "cupy compile 7.5", is a probe too.
        if job.startswith(prefix) and name not in _PROBE_NAMES and " " not in name:
            started.append(name)

    checks = []
    complete = True
    for name in dict.fromkeys([*started, *mandatory]):
        check = _check_workload(observations[prefix + name], gpu)
        # An extension that was built for another NumPy can crash later, with no message.
        if check.cause is Cause.UNKNOWN and import_result.facts.get("numpy_complained"):
            check = structs.replace(check, cause=Cause.NUMPY_ABI)
        if (
            check.status == "failed"
            and gpu is None
            and name in framework.workloads.mandatory_on_gpu
        ):
            check = structs.replace(check, status="warning")
        if check.status == "failed" or (name in mandatory and check.status != "passed"):
            complete = False
        checks.append(check)
    return SmokeResults(checks, complete)


def _check_workload(result: JobResult, gpu: Machine | None) -> Check:
    if result.status == "skipped":
        return skipped_check(result.name, result.detail)
    used_gpu = str(result.facts.get("gpu") or "").removeprefix("NVIDIA ")
    expected_gpu = gpu.gpu if gpu else ""
    if result.status != "passed":
        check = result.to_failed_check(result.name, on_cpu=gpu is None)
    elif gpu and not used_gpu:
        check = failed_check(result.name, Cause.DRIVER_UNAVAILABLE, "it fell back to the CPU")
    elif used_gpu != expected_gpu:
        detail = f"it ran on the {used_gpu}, not on the {expected_gpu or 'CPU'}"
        check = failed_check(result.name, Cause.UNKNOWN, detail)
    else:
        summary = str(result.facts.get("summary", ""))
        if result.facts.get("stubbed"):
            summary += ", with a stub for the driver"
        check = passed_check(result.name, summary)
    return structs.replace(
        check,
        seconds=result.seconds or None,
        peak_memory=result.peak_memory,
        peak_gpu_memory=result.facts.get("peak_gpu_memory"),
    )
