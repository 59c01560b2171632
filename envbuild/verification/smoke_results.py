"""The checks behind the levels ``cpu`` and ``gpu``: the workloads' results."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from envbuild.matrix.causes import Cause
from envbuild.matrix.schema import Framework
from envbuild.model.certificate import Check, failed, passed, skipped
from envbuild.model.target import Machine
from envbuild.verification.observations import Observations, Result

_PROBES = ("import", "kernels", "extensions")


class Smoke(NamedTuple):
    checks: list[Check]
    complete: bool
    """Whether every mandatory workload passed on the device asked for, and no other failed."""


def smoke(frameworks: Sequence[Framework], seen: Observations, gpu: Machine | None) -> Smoke:
    """Judge the workloads that were asked to run on this GPU, or else on the CPU."""
    on_gpu = gpu is not None
    checks: list[Check] = []
    complete = bool(frameworks)
    for framework in frameworks:
        rules, prefix = framework.workloads, f"{framework.name} "
        if seen[prefix + "import"].status != "passed":
            reason = "the framework does not import"
        elif not on_gpu and not framework.cpu_mode:
            reason = f"{framework.name} has no CPU mode"
        else:
            reason = ""
        if reason:
            checks.append(skipped(prefix + "workloads", reason))
            complete = False
            continue
        ran = [name.removeprefix(prefix) for name in seen.results if name.startswith(prefix)]
        names = [name for name in ran if name not in _PROBES and " " not in name]
        mandatory = rules.mandatory + (rules.mandatory_on_gpu if on_gpu else ())
        for name in dict.fromkeys([*names, *mandatory]):
            check = _measured(_workload(seen[prefix + name], gpu), seen[prefix + name])
            if check.cause is Cause.UNKNOWN and seen[prefix + "import"].facts.get(
                "numpy_complained"
            ):
                check = structs.replace(check, cause=Cause.NUMPY_ABI)
            if check.status == "failed" and name in rules.mandatory_on_gpu and not on_gpu:
                check = structs.replace(check, status="warning")
            good = check.status == "passed" if name in mandatory else check.status != "failed"
            complete = complete and good
            checks.append(check)
    return Smoke(checks, complete)


def _measured(check: Check, result: Result) -> Check:
    if check.status == "skipped":
        return check
    return structs.replace(
        check,
        seconds=result.seconds or None,
        peak_memory=result.peak_memory,
        peak_gpu_memory=result.facts.get("peak_gpu_memory"),
    )


def _workload(result: Result, gpu: Machine | None) -> Check:
    if result.status == "skipped":
        return skipped(result.name, result.detail)
    if result.status != "passed":
        return result.as_failure(result.name, on_cpu=gpu is None)
    used = str(result.facts.get("gpu") or "").removeprefix("NVIDIA ")
    if gpu and not used:
        return failed(result.name, Cause.DRIVER_UNAVAILABLE, "it fell back to the CPU")
    if used != (gpu.gpu if gpu else ""):
        detail = f"it ran on the {used}, not on the {gpu.gpu if gpu else 'CPU'}"
        return failed(result.name, Cause.UNKNOWN, detail)
    return passed(result.name, str(result.facts.get("summary", "")))
