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
    """Return the steps that fix the diagnosed failure, in the order in which to show them.

    If several causes are possible, the first step says how to tell which is the real one. The extra
    steps in ``remarks`` follow, and then the fix for the most likely cause.
    """
    steps = [decision.check] if decision.check else []
    steps += remarks
    signature = decision.signature
    if signature.fix and signature.cause is decision.cause:
        steps += signature.fix
    else:
        steps += _general_steps(decision.cause, framework)
    return steps


def list_steps_for_cause(cause: Cause, text: str, framework: str | None) -> list[str]:
    """Return the steps that fix a failure whose cause is already known.

    If ``text`` has a known error message with specific advice for this cause, return that advice.
    Otherwise, return the general advice for the cause.
    """
    decision = choose_cause(scan_text(text))
    if decision.cause is cause and (decision.signature.fix or decision.check):
        return list_fix_steps(decision, framework)
    if cause is Cause.UNKNOWN:
        return []
    return _general_steps(cause, framework)


def collect_remarks(matches: Sequence[SignatureMatch], cause: Cause, target: Target) -> list[str]:
    """Return extra fix steps, based on messages in the log that did not decide the cause.

    These messages are the matched signatures of the rank ``remark``. A remark's steps are included
    if it is about ``cause`` and, where it is limited to certain GPUs, the target has such a GPU.
    """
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
    """Return a sentence for each old GPU in the target, naming its last supported CUDA and driver.

    Return an empty list if ``cause`` is unknown, or if installing other versions would not fix it.
    """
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
