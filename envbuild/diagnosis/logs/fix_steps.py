"""Put together the numbered steps that tell a user how to fix a diagnosed failure."""

import re
import shlex
from collections.abc import Iterable, Sequence

from envbuild.diagnosis.logs.ranking import CauseDecision, choose_cause
from envbuild.diagnosis.logs.scan import SignatureMatch, scan_text
from envbuild.diagnosis.logs.signatures import (
    LibraryProvider,
    load_advice,
    load_framework_profile,
    load_library_providers,
    load_package_profiles,
)
from envbuild.matrix.causes import Cause
from envbuild.matrix.schema import matches_patterns
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import satisfies_specifier, sm_name
from envbuild.model.target import Target

_LIBRARY_FILE = re.compile(r"\b(?:lib[\w-]{1,40}\.so(?:\.[0-9]{1,3}){0,3}|[\w-]{1,40}\.dll)")
# Advice is given for the package at fault and for the one that called it.
_MAX_PACKAGES = 2
_UNRECOGNIZED_RANKS = ("guess", "hint", "failure", "doubt")


def list_fix_steps(
    decision: CauseDecision,
    framework: str | None,
    packages: Sequence[str] = (),
    remarks: Iterable[str] = (),
) -> list[str]:
    """Return the steps that fix the diagnosed failure, in the order in which to show them.

    If several causes are possible, the first step says how to tell which is the real one. The extra
    steps in ``remarks`` follow, and then the fix for the most likely cause, from the most specific
    advice to the most general. ``packages`` are the GPU packages that may be at fault, the most
    likely first.
    """
    steps = [decision.check] if decision.check else []
    steps += remarks
    cause = decision.cause
    signature = decision.signature
    has_own_fix = bool(signature.fix) and signature.cause is cause
    provider = _find_missing_library(decision)

    if has_own_fix:
        for name in packages:
            steps += signature.package_fix.get(name, ())
    # A package's advice is about its CUDA libraries, and not about one of the system's.
    lacks_system_library = provider is not None and provider.apt is not None
    package_steps = []
    if (signature.general_fix or not has_own_fix) and not lacks_system_library:
        package_steps = _package_steps(cause, packages)
    steps += package_steps
    if provider:
        steps.append(_describe_provider(provider))
    if has_own_fix:
        steps += signature.fix
    else:
        steps += _general_steps(cause, None if package_steps else framework)
    if packages and _is_unrecognized(decision):
        steps.append(
            f"The error came up in {packages[0]}. Upgrade it, or go back to the last release that "
            "worked. `pip check` shows whether its dependencies have the versions that it needs."
        )
    return list(dict.fromkeys(steps))


def list_steps_for_cause(cause: Cause, text: str, framework: str | None) -> list[str]:
    """Return the steps that fix a failure whose cause is already known.

    If ``text`` has a known error message with specific advice for this cause, return that advice.
    Otherwise, return the general advice for the cause.
    """
    decision = choose_cause(scan_text(text))
    signature = decision.signature
    if decision.cause is cause and (signature.fix or signature.package or decision.check):
        return list_fix_steps(decision, framework, [signature.package] if signature.package else [])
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
        if remark.rank != "remark" or cause not in remark.possible_causes:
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

    If a build lacks kernels for a current GPU, the sentence names the first CUDA that has them.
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
        elif row and row.first_cuda and cause is Cause.ARCH_UNSUPPORTED:
            steps.append(
                f"A build can have kernels for {sm_name(row.capability)} only if it was made with "
                f"CUDA {row.first_cuda} or later."
            )
    return steps


def _is_unrecognized(decision: CauseDecision) -> bool:
    """Return whether the error is none that envbuild has specific advice for."""
    if Cause.UNKNOWN not in (decision.cause, *decision.candidates):
        return False
    return decision.signature.general_fix or decision.signature.rank in _UNRECOGNIZED_RANKS


def _find_missing_library(decision: CauseDecision) -> LibraryProvider | None:
    """Return the package that holds the library which the error says is missing, if it is known."""
    if decision.cause is not Cause.LIBRARY_MISSING or not decision.evidence:
        return None
    # The missing library is named after the one that needs it.
    for file_name in reversed(_LIBRARY_FILE.findall(decision.evidence[0])):
        for row in load_library_providers():
            if matches_patterns(file_name.lower(), row.files):
                return row
    return None


def _describe_provider(provider: LibraryProvider) -> str:
    if provider.pip:
        return (
            f"`pip install {shlex.quote(provider.pip)}` brings the missing library. Put its folder "
            "in site-packages on LD_LIBRARY_PATH, or on PATH in Windows."
        )
    return f"Install the Debian package {provider.apt}. For an image, add `--apt {provider.apt}`."


def _general_steps(cause: Cause, framework: str | None) -> list[str]:
    framework_steps = load_framework_profile(framework).fix.get(cause, ())
    return [*framework_steps, *load_advice()[cause].fix]


def _package_steps(cause: Cause, packages: Sequence[str]) -> list[str]:
    profiles = load_package_profiles()
    advice = [profiles[name].fix[cause] for name in packages if cause in profiles[name].fix]
    return [step for steps in advice[:_MAX_PACKAGES] for step in steps]
