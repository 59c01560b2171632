"""Put together the numbered steps that tell a user how to fix a diagnosed failure."""

from collections.abc import Iterable, Sequence

from envbuild.diagnosis.logs.ranking import CauseDecision, choose_cause
from envbuild.diagnosis.logs.scan import SignatureMatch, scan_text
from envbuild.diagnosis.logs.signatures import load_advice, load_framework_profile
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import satisfies_specifier
from envbuild.model.target import Target


def list_fix_steps(
    decision: CauseDecision, framework: str | None, remarks: Iterable[str] = ()
) -> list[str]:
    """Return how to tell the candidates apart, then the remarks, then the fix itself."""
    steps = [decision.check] if decision.check else []
    steps += remarks
    signature = decision.signature
    if signature.fix and signature.cause is decision.cause:
        steps += signature.fix
    else:
        steps += _general_steps(decision.cause, framework)
    return steps


def list_steps_for_cause(cause: Cause, text: str, framework: str | None) -> list[str]:
    """Return the steps for a failure of known cause, as specific as its error text allows."""
    decision = choose_cause(scan_text(text))
    if decision.cause is cause and (decision.signature.fix or decision.check):
        return list_fix_steps(decision, framework)
    if cause is Cause.UNKNOWN:
        return []
    return _general_steps(cause, framework)


def collect_remarks(matches: Sequence[SignatureMatch], cause: Cause, target: Target) -> list[str]:
    """Return the steps of the matched ``remark`` signatures that apply to this cause and GPU."""
    steps = []
    for match in matches:
        remark = match.signature
        if remark.rank != "remark" or remark.cause is not cause:
            continue
        gpu_label = ""
        for machine in target.machines:
            capability = machine.compute_capability
            if capability and satisfies_specifier(capability, remark.capabilities or ""):
                gpu_label = machine.gpu_label
                break
        if gpu_label or not remark.capabilities:
            steps += [step.replace("{gpu}", gpu_label) for step in remark.fix]
    return steps


def describe_gpu_limits(cause: Cause, target: Target, matrix: Matrix) -> list[str]:
    """Return the last CUDA and driver for each old GPU, if the fix is to install something."""
    if load_advice()[cause].no_image or cause in (Cause.UNKNOWN, Cause.NONE):
        return []
    steps = []
    for machine in target.machines:
        row = matrix.architectures.get(machine.compute_capability or "")
        if row and row.last_cuda and row.last_driver:
            steps.append(
                f"The {machine.gpu_label} has compute capability {row.capability}: "
                f"install no CUDA after {row.last_cuda}, and no driver after {row.last_driver}."
            )
    return steps


def _general_steps(cause: Cause, framework: str | None) -> list[str]:
    framework_steps = load_framework_profile(framework).fix.get(cause, ())
    return [*framework_steps, *load_advice()[cause].fix]
