"""Judge an existing lock for a target: its frameworks, its CUDA and its GPU packages."""

from collections.abc import Mapping, Sequence

from envbuild.compatibility import rules
from envbuild.compatibility.resolver import IncompatibleError, Resolution, build_refusal
from envbuild.compatibility.supported_targets import collect_supported_targets
from envbuild.compatibility.toolkit import asks_for_toolkit, judge_toolkit
from envbuild.indexes.settings import Sources
from envbuild.locking.gpu_packages.locked_packages import (
    judge_locked_packages,
    list_locked_stack_packages,
    read_locked_scans,
)
from envbuild.locking.gpu_packages.vendor_wheels import is_vendor_url
from envbuild.locking.lock_platform import fit_target_to_lock
from envbuild.matrix.tables import Matrix
from envbuild.model.gpu_binary import WheelScan
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.model.stack import find_stack_parts
from envbuild.model.target import Machine, SupportedTargets, Target
from envbuild.model.verdict import FITS, Verdict, combine_verdicts
from envbuild.nvidia.forward_compatibility import with_compat_driver
from envbuild.util.errors import UnavailableError


def judge_lock(lock: Lock, target: Target, matrix: Matrix) -> Verdict:
    """Return the problems and warnings that a lock has on the target. This is offline.

    The kernels of a wheel count only if they have been read on this machine before.
    """
    matrix = matrix.for_platform(lock.platform)
    machines = with_compat_driver(target.machines, lock.cuda_compat)
    return _judge(lock, read_locked_scans(lock, machines, None, matrix), machines, matrix)


def require_lock_fits(lock: Lock, target: Target, sources: Sources, matrix: Matrix) -> None:
    """Raise ``IncompatibleError`` if a lock does not run on the target.

    To learn which GPUs its packages support, their wheels on the indexes are scanned, unless a scan
    is cached. Raise ``BadInputError`` if the user named a target on another platform.
    """
    matrix = matrix.for_platform(lock.platform)
    target = fit_target_to_lock(target, lock)
    machines = with_compat_driver(target.machines, lock.cuda_compat)
    problems = _judge_stack(lock, machines, matrix).problems
    if problems and lock.stack.frameworks:
        pins = [f"{name}=={release}" for name, release in lock.stack.frameworks.items()]
        raise IncompatibleError(
            build_refusal(
                problems, Request.parse(pins), target, vendor=sources.vendor_allowed, matrix=matrix
            )
        )
    if machines and not problems:
        scans = read_locked_scans(lock, machines, sources, matrix)
        problems = judge_locked_packages(lock, scans, machines, matrix).problems
    if problems:
        error = IncompatibleError(Resolution(False, None, problems, (), (), target))
        error.hint = "Lock the same requirements for this target, to get releases that run there."
        raise error


def require_allowed_indexes(lock: Lock, sources: Sources) -> None:
    """Raise ``UnavailableError`` if a lock needs a vendor's index that ``sources`` leaves out."""
    if lock.vendor_variant and not sources.vendor_allowed:
        raise UnavailableError(
            f"The lock takes its framework from the vendor's {lock.vendor_variant} index, "
            "which --mirrors-only leaves out.",
            "Name a mirror of it with --torch-index.",
        )
    from_vendor = [entry.name for entry in lock.wheels if is_vendor_url(entry.url)]
    if from_vendor and sources.mirrors_only:
        raise UnavailableError(
            f"The lock takes {', '.join(from_vendor)} from NVIDIA's own index, which "
            "--mirrors-only leaves out.",
            "Lock again, and name a mirror of it with --extra-index-url.",
        )


def require_packages_fit(
    lock: Lock, scans: Mapping[str, WheelScan], target: Target, matrix: Matrix
) -> None:
    """Raise ``IncompatibleError`` if a new lock's GPU package does not run on the target."""
    machines = with_compat_driver(target.machines, lock.cuda_compat)
    problems = judge_locked_packages(lock, scans, machines, matrix).problems
    if problems:
        raise IncompatibleError(Resolution(False, None, problems, (), (), target))


def find_unjudged_part(
    lock: Lock, request: Request, target: Target, sources: Sources, matrix: Matrix
) -> str | None:
    """Return a sentence if a lock has GPU packages or asks for CUDA, but its stack has neither.

    Such a lock is from an envbuild that fitted only frameworks to the target.
    """
    if lock.stack.cuda is None and asks_for_toolkit(request) and not request.conda:
        return "It has no CUDA."
    if lock.stack.packages:
        return None
    scans = read_locked_scans(lock, target.machines, sources, matrix)
    packages = list_locked_stack_packages(lock, scans, matrix)
    return f"It was not fitted to the target for {', '.join(packages)}." if packages else None


def find_lock_targets(lock: Lock, matrix: Matrix) -> SupportedTargets | None:
    """Return the GPUs and drivers that a lock runs on, or None if that is not known."""
    matrix = matrix.for_platform(lock.platform)
    stack = lock.stack
    if stack.cuda not in matrix.toolkits:
        return None
    if stack.frameworks and not find_stack_parts(stack, matrix):
        return None
    if not stack.frameworks and any(recipe.architectures for recipe in lock.recipes.values()):
        # Only the audit sees what these builds produce.
        return None
    scans = read_locked_scans(lock, (), None, matrix)

    def fits_machine(machine: Machine) -> bool:
        return not _judge(lock, scans, [machine], matrix).problems

    return collect_supported_targets(stack.cuda, fits_machine, matrix)


def _judge(
    lock: Lock, scans: Mapping[str, WheelScan], machines: Sequence[Machine], matrix: Matrix
) -> Verdict:
    stack_verdict = _judge_stack(lock, machines, matrix)
    if stack_verdict.problems or not machines:
        return stack_verdict
    return combine_verdicts([stack_verdict, judge_locked_packages(lock, scans, machines, matrix)])


def _judge_stack(lock: Lock, machines: Sequence[Machine], matrix: Matrix) -> Verdict:
    stack = lock.stack
    if stack.cuda not in matrix.toolkits:
        return FITS
    if not stack.frameworks and (lock.devel or not stack.packages):
        return judge_toolkit(stack.cuda, stack.cudnn, machines, matrix)
    if not stack.frameworks and not lock.files_in_layer("cuda"):
        # The packages contain what they need of CUDA, and are judged by their binaries.
        return FITS
    parts = find_stack_parts(stack, matrix)
    return rules.judge_stack(parts, stack.cuda, stack.cudnn, machines, matrix)
