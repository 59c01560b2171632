"""Search for the smallest change to a command line that makes a failing request work."""

from itertools import islice
from typing import NamedTuple

from msgspec import structs

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.resolver import IncompatibleError, StackFinder
from envbuild.compatibility.smallest_change import RequestChange, list_smallest_changes
from envbuild.inputs.build_inputs import BuildInputs
from envbuild.model.lock import Lock
from envbuild.model.target import Target
from envbuild.util.errors import EnvbuildError
from envbuild.util.progress import Progress

_MAX_ROUNDS = 6
_MAX_STACKS = 50


class SuggestedChange(NamedTuple):
    """Flags to add to a command line, and whether the packages can be locked with them."""

    change: RequestChange
    locks: bool = False
    """Whether the changed request was locked successfully."""
    obstacle: str | None = None
    """The error message, if locking was tried with the change and failed."""
    note: str | None = None
    """A message for the user if a smaller change was tried first and failed, saying why."""


def find_compatible_change(
    inputs: BuildInputs, target: Target, earlier: RequestChange
) -> RequestChange | None:
    """Find the smallest change to the command line after which a stack fits the target.

    This uses no network. ``earlier`` holds the flags that previous steps of the search added, and
    the result includes them. Return None if a stack already fits with ``earlier``, or if no change
    makes one fit.
    """
    if _find_best_stack(inputs, target, earlier):
        return None
    vendor_allowed = inputs.indexes.vendor_allowed
    additions = list_smallest_changes(
        inputs.request_with(earlier), target.machines, vendor=vendor_allowed, matrix=inputs.matrix
    )
    for addition in islice(additions, _MAX_STACKS):
        change = earlier.followed_by(addition, inputs.matrix)
        if not _find_best_stack(inputs, target, change):
            continue
        # A file's CUDA version is ignored for a release that has no build for it, so the flag
        # that replaces that version is often not needed.
        without_cuda = structs.replace(change, cuda=earlier.cuda, cudnn=earlier.cudnn)
        return without_cuda if _find_best_stack(inputs, target, without_cuda) else change
    return None


def find_change_that_locks(
    error: EnvbuildError, inputs: BuildInputs, progress: Progress
) -> SuggestedChange | None:
    """Search for flags to add to the command line, so that the request can be locked.

    The search adds flags that fix ``error``, tries to lock, and repeats that with each new error.
    This can take minutes. If locking never succeeds, return the last change that was tried, with
    its error. Return None if no change was found to try.
    """
    # Imported here, since `envbuild resolve` uses this module and never locks.
    from envbuild.locking.sdists.nvcc import CudaTooOldForNvccError
    from envbuild.pipeline import Session

    target = error.resolution.target if isinstance(error, IncompatibleError) else inputs.target
    target = Session(inputs.matrix, inputs.indexes).detect_target(target)
    change = RequestChange()
    note = None
    for _ in range(_MAX_ROUNDS):
        try:
            extended = _extend_change(change, error, inputs, target, progress)
            if extended == change:
                break
            if isinstance(error, CudaTooOldForNvccError) and change != RequestChange():
                note = f"A smaller change is not enough: {error.message} {error.hint}"
            change = extended
            _lock_with_change(change, inputs, target)
            return SuggestedChange(change, locks=True, note=note)
        except EnvbuildError as next_error:
            error = next_error
    if change == RequestChange():
        return None
    return SuggestedChange(change, obstacle=f"{error.message} {error.hint or ''}".strip())


def _lock_with_change(change: RequestChange, inputs: BuildInputs, target: Target) -> Lock:
    from envbuild.locking.create_lock import lock
    from envbuild.pipeline import Session

    request = inputs.request_with(change)
    if request.base:
        # This lock must not be cached: without an engine, the base's glibc is a guess.
        return lock(request, target, inputs.indexes, matrix=inputs.matrix)
    return Session(inputs.matrix, inputs.indexes).lock(request, target).lock


def _extend_change(
    change: RequestChange,
    error: EnvbuildError,
    inputs: BuildInputs,
    target: Target,
    progress: Progress,
) -> RequestChange:
    """Return ``change`` with flags added that fix ``error``, or unchanged if none are found."""
    from envbuild.locking.conda.refusal import UnsolvableSpecsError, WheelsOverCondaError
    from envbuild.locking.gpu_packages.refusal import UnfitPackageError
    from envbuild.locking.repair.nearest_release import find_nearest_releases
    from envbuild.locking.repair.relax_pins import relax_pins, relax_pins_for_stack
    from envbuild.locking.sdists.nvcc import CudaTooOldForNvccError
    from envbuild.locking.solvers.interface import ConflictError

    request = inputs.request_with(change)
    if isinstance(error, CudaTooOldForNvccError):
        return _find_change_with_nvcc(inputs, target) or change
    if isinstance(error, UnfitPackageError):

        def try_lock(addition: RequestChange) -> Lock:
            return _lock_with_change(change.followed_by(addition, inputs.matrix), inputs, target)

        addition = find_nearest_releases(
            error, request, try_lock, inputs.indexes, progress, inputs.matrix
        )
        return change.followed_by(addition, inputs.matrix)
    if isinstance(error, UnsolvableSpecsError):
        return change.followed_by(RequestChange(error.overrides), inputs.matrix)
    if isinstance(error, WheelsOverCondaError):
        request = error.pip_request
    if isinstance(error, ConflictError):
        addition = relax_pins(request, target, inputs.indexes, progress, inputs.matrix)
        return change.followed_by(addition, inputs.matrix)
    if not isinstance(error, IncompatibleError):
        return change
    compatible = find_compatible_change(inputs, target, change)
    if compatible:
        return compatible
    if error.resolution.alternatives:
        # The request itself fits, so it is one of its dependencies that pins the framework.
        stack = error.resolution.alternatives[0]
        addition = relax_pins_for_stack(
            stack, request, target, inputs.indexes, progress, inputs.matrix
        )
        return change.followed_by(addition, inputs.matrix)
    return change


def _find_change_with_nvcc(inputs: BuildInputs, target: Target) -> RequestChange | None:
    """Find the smallest change of flags that selects a CUDA version whose nvcc is available.

    Building a CUDA package from source needs nvcc, and conda-forge lacks it for old CUDA versions.
    """
    from envbuild.locking.sdists.nvcc import conda_forge_has_nvcc

    vendor_allowed = inputs.indexes.vendor_allowed
    for change in list_smallest_changes(
        inputs.request, target.machines, vendor=vendor_allowed, matrix=inputs.matrix
    ):
        without_cuda = structs.replace(change, cuda=None, cudnn=None)
        with_cuda_12 = change.followed_by(RequestChange(cuda="12"), inputs.matrix)
        for variant in dict.fromkeys([without_cuda, change, with_cuda_12]):
            best = _find_best_stack(inputs, target, variant)
            if best and conda_forge_has_nvcc(best.cuda):
                return variant
    return None


def _find_best_stack(
    inputs: BuildInputs, target: Target, change: RequestChange
) -> Candidate | None:
    request = inputs.request_with(change)
    return StackFinder(
        request, vendor=inputs.indexes.vendor_allowed, matrix=inputs.matrix
    ).find_best(target.machines)
