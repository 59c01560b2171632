"""Suggest an ``envbuild make`` command that changes the GPU package at fault, such as vLLM.

Names in the command come from ``matrices/diagnosis``. Versions come from the compatibility matrix,
or have been parsed as versions. No other text of the log reaches it.
"""

import shlex
from collections.abc import Iterator, Sequence

from packaging.version import Version

from envbuild.compatibility.alternatives import sort_by_nearness
from envbuild.compatibility.cuda_providers import FIRST_NVCC
from envbuild.compatibility.resolver import resolve
from envbuild.compatibility.suggested_command import format_target_flags
from envbuild.diagnosis.logs.image_suggestion import (
    DRIVER_CAUSES,
    RELEASE_CAUSES,
    ImageSuggestion,
    ask_for_target_flags,
    explain_missing_fact,
    find_missing_fact,
    mention_wsl,
)
from envbuild.diagnosis.logs.logged_stack import LoggedStack, judge_logged_package, judge_package_on
from envbuild.diagnosis.logs.ranking import CauseDecision
from envbuild.diagnosis.logs.signatures import load_package_profiles
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, satisfies_specifier
from envbuild.model.request import Request
from envbuild.util.errors import BadInputError

# Each release that is tried costs a call of the resolver.
_MAX_RELEASES = 12


def choose_package_to_change(suspects: Sequence[str], framework: str | None) -> str | None:
    """Return the package that a command should change, or None if that is the framework.

    A package cannot be changed alone if another one pins it, as vLLM pins xformers.
    """
    if not suspects:
        return None
    profiles = load_package_profiles()
    at_fault = suspects[0]
    for name in suspects:
        if at_fault in profiles[name].pins:
            return name
    is_part_of_framework = framework is not None and profiles[at_fault].part_of == framework
    return None if is_part_of_framework else at_fault


def suggest_package_image(
    name: str, decision: CauseDecision, logged: LoggedStack, matrix: Matrix, *, vendor: bool
) -> ImageSuggestion:
    """Return the command for an image in which the package ``name`` does not have this fault."""
    missing = find_missing_fact(decision.cause, logged.target)
    devel = decision.signature.devel
    for requirement in _list_requirements(name, decision, logged, matrix):
        for companions in _list_companions(name, logged, is_pinned=not missing):
            arguments = [*companions, requirement]
            if not _resolves(arguments, logged, matrix, devel=devel, vendor=vendor):
                continue
            command = f"envbuild make {shlex.join([*arguments, '--devel'] if devel else arguments)}"
            if missing:
                return ImageSuggestion(explain_missing_fact(missing), command)
            command += format_target_flags(logged.target, matrix)
            return ImageSuggestion(_explain(name, requirement, logged, devel=devel), command)
    return ImageSuggestion(f"envbuild knows no other release of {name} that would fix this.")


def _list_requirements(
    name: str, decision: CauseDecision, logged: LoggedStack, matrix: Matrix
) -> Iterator[str]:
    """Yield requirements for the package that could fix the failure, the best first."""
    cause = decision.cause
    failed = logged.packages.get(name)
    fixed_in = decision.signature.fixed_in if decision.signature.package == name else None
    if fixed_in:
        newer = (
            f",>{failed.public}" if failed and satisfies_specifier(failed.public, fixed_in) else ""
        )
        yield f"{name}{fixed_in}{newer}"
        return
    if failed is None:
        yield name
        return

    releases = [release.version for release in matrix.package_releases(name)]
    if not releases or find_missing_fact(cause, logged.target):
        # `make` reads the wheels, and chooses the newest release that runs on the machine.
        must_change = cause in RELEASE_CAUSES and not _is_built_anew(name, failed, matrix)
        yield f"{name}!={failed.public}" if must_change else name
        return
    usable = (
        release
        for release in sort_by_nearness(releases, Version(failed.base_version))
        if _could_fix(name, release, cause, logged, matrix)
    )
    for release, _ in zip(usable, range(_MAX_RELEASES), strict=False):
        yield f"{name}=={release}"


def _is_built_anew(name: str, failed: Version, matrix: Matrix) -> bool:
    """Return whether an image gets another build of the failed release, and not the same one."""
    package = matrix.package_named(name)
    return bool(failed.local) or (package is not None and package.kernels == "source")


def _could_fix(name: str, release: str, cause: Cause, logged: LoggedStack, matrix: Matrix) -> bool:
    """Return whether a release runs on the machine, and is unlikely to fail as the logged one."""
    verdict = judge_package_on(name, release, logged.target, matrix)
    if verdict.problems:
        return False
    if cause not in RELEASE_CAUSES:
        return True
    # Minor-version compatibility, or compiling PTX, may be just what failed.
    if verdict.driver_warnings if cause in DRIVER_CAUSES else verdict.ptx_warnings:
        return False
    failed = logged.packages[name]
    if _is_built_anew(name, failed, matrix):
        return True
    if parse_version(release) == failed:
        return False
    failed_verdict = judge_logged_package(name, logged, matrix)
    if failed_verdict.problems or failed_verdict.warnings:
        return True
    # The rules see no fault in the failed release, so a neighbour that they pass is no safer. Only
    # an older CUDA helps an old driver, and only the newest release a GPU that is not supported.
    if cause is Cause.ARCH_UNSUPPORTED:
        return release == matrix.package_releases(name)[0].version
    return _release_cuda(name, release, matrix) < _release_cuda(name, failed.public, matrix)


def _release_cuda(name: str, version: str, matrix: Matrix) -> Version:
    release = matrix.find_release(name, version)
    return parse_version(release.cuda if release and release.cuda else "99")


def _list_companions(name: str, logged: LoggedStack, *, is_pinned: bool) -> list[list[str]]:
    """Return the choices for the command's other packages, the best first.

    The logged framework is kept, in its release if possible, unless the package brings its own.
    """
    profile = load_package_profiles()[name]
    callers = list(profile.callers)
    if logged.framework is None or logged.framework in profile.pins:
        return [callers]
    choices = [[*callers, logged.framework], callers]
    if logged.release and is_pinned:
        choices.insert(0, [*callers, f"{logged.framework}=={logged.release.public}"])
    return choices


def _resolves(
    arguments: list[str], logged: LoggedStack, matrix: Matrix, *, devel: bool, vendor: bool
) -> bool:
    try:
        request = Request.parse(arguments, devel=devel)
        resolution = resolve(request, logged.target, vendor=vendor, matrix=matrix)
    except BadInputError:
        return False
    if resolution.stack is None or resolution.problems or resolution.needs_base:
        return False
    cuda = resolution.stack.cuda
    return not (devel and cuda and parse_version(cuda) < parse_version(FIRST_NVCC))


def _explain(name: str, requirement: str, logged: LoggedStack, *, devel: bool) -> str:
    failed = logged.packages.get(name)
    if requirement == name:
        sentences = [f"The command below builds an image with a {name} that fits, and its CUDA."]
    elif failed is None or requirement == f"{name}=={failed.public}":
        sentences = [f"The command below builds an image with {requirement}, and all it needs."]
    else:
        sentences = [f"Change {name} {failed} to {requirement}. The command below builds that."]
    sentences += ask_for_target_flags(logged.target)
    if devel:
        sentences.append("It includes nvcc for its CUDA, and a compatible C++ compiler.")
    return " ".join([*sentences, *mention_wsl(logged)])
