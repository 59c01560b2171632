"""Suggest an ``envbuild make`` command that changes the GPU package at fault, such as vLLM.

Names in the command come from ``matrices/diagnosis``. Versions come from the compatibility matrix,
or have been parsed as versions. No other text of the log reaches it.
"""

import shlex
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from packaging.version import Version

from envbuild.compatibility.alternatives import sort_by_nearness
from envbuild.compatibility.cuda_providers import FIRST_NVCC
from envbuild.compatibility.package_search import PackageSearch
from envbuild.compatibility.requested_packages import PackageBuild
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
from envbuild.diagnosis.logs.logged_stack import (
    LoggedStack,
    find_broken_rules,
    judge_package_builds,
    list_known_builds,
)
from envbuild.diagnosis.logs.ranking import CauseDecision
from envbuild.diagnosis.logs.signatures import load_package_profiles
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, satisfies_specifier
from envbuild.model.request import Request
from envbuild.model.stack import Stack
from envbuild.model.verdict import combine_verdicts
from envbuild.util.errors import BadInputError

# Each release that is tried costs a call of the resolver.
_MAX_RELEASES = 6


class _Fit(NamedTuple):
    """How a release runs on the machine that failed."""

    build: PackageBuild
    cuda: str | None
    is_marginal: bool
    """Whether it relies on minor-version compatibility or on PTX, which may be just what failed."""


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
    requirements = _list_requirements(name, decision, logged, matrix, vendor=vendor)
    for requirement in islice(requirements, _MAX_RELEASES):
        for companions in _list_companions(name, logged, is_pinned=not missing):
            arguments = [*companions, requirement]
            stack = _resolve_arguments(arguments, logged, matrix, devel=devel, vendor=vendor)
            if stack is None:
                continue
            command = f"envbuild make {shlex.join([*arguments, '--devel'] if devel else arguments)}"
            if missing:
                return ImageSuggestion(explain_missing_fact(missing), command)
            command += format_target_flags(logged.target, matrix)
            return ImageSuggestion(_explain(name, stack, logged, devel=devel), command)
    return ImageSuggestion(f"envbuild knows no other release of {name} that would fix this.")


def _list_requirements(
    name: str, decision: CauseDecision, logged: LoggedStack, matrix: Matrix, *, vendor: bool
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

    releases = {build.version for build in list_known_builds(name, matrix)}
    if not releases or find_missing_fact(cause, logged.target):
        # `make` reads the wheels, and chooses the newest release that runs on the machine.
        must_change = cause in RELEASE_CAUSES and not _is_built_anew(name, matrix)
        yield f"{name}!={failed.public}" if must_change else name
        return
    nearest_first = sort_by_nearness(releases, Version(failed.public))
    if cause in RELEASE_CAUSES:
        fits = _exclude_same_fault(name, nearest_first, cause, logged, matrix, vendor=vendor)
    else:
        fits = _fit_releases(name, nearest_first, cause, logged, matrix, vendor=vendor)
    for fit in fits:
        if parse_version(fit.build.version) != Version(failed.public):
            yield f"{name}=={fit.build.version}"
        elif _is_built_anew(name, matrix):
            # A package that the image compiles has no reason to stay in the release that failed.
            yield name
        else:
            # The build's own name, such as tensorrt-cu12, shows how it differs from the failed one.
            yield f"{fit.build.name}=={fit.build.version}"


def _is_built_anew(name: str, matrix: Matrix) -> bool:
    """Return whether an image compiles the package itself, and so never gets the failed build."""
    return _kernel_origin(name, matrix) == "source"


def _kernel_origin(name: str, matrix: Matrix) -> str | None:
    package = matrix.package_named(name)
    return package.kernels if package else None


def _fit_releases(
    name: str,
    releases: list[str],
    cause: Cause,
    logged: LoggedStack,
    matrix: Matrix,
    *,
    vendor: bool,
) -> Iterator[_Fit]:
    """Yield how each release, with its dependencies, runs on the logged machine, if it does."""
    machines = logged.target.machines
    for release in releases:
        search = PackageSearch(Request.parse([f"{name}=={release}"]), vendor=vendor, matrix=matrix)
        found = search.find_best(machines)
        build = found.choice.find_build(name) if found else None
        if found is None or build is None:
            continue
        verdicts = [found.candidate.verdict, search.judge(found.choice, machines, found.cuda)]
        verdict = combine_verdicts(verdicts)
        warnings = verdict.driver_warnings if cause in DRIVER_CAUSES else verdict.ptx_warnings
        yield _Fit(build, found.cuda, is_marginal=bool(warnings))


def _exclude_same_fault(
    name: str,
    releases: list[str],
    cause: Cause,
    logged: LoggedStack,
    matrix: Matrix,
    *,
    vendor: bool,
) -> Iterator[_Fit]:
    """Yield the releases that are unlikely to fail on this GPU or driver as the logged one did."""
    failed = logged.packages[name]
    failed_fits = _fit_releases(name, [failed.public], cause, logged, matrix, vendor=vendor)
    failed_fit = next(failed_fits, None)
    newest = max(releases, key=parse_version)
    marginal = []
    for fit in _fit_releases(name, releases, cause, logged, matrix, vendor=vendor):
        release = fit.build.version
        if parse_version(release) == Version(failed.public):
            is_better = _is_other_build(name, fit, logged, matrix)
        elif failed_fit is None or failed_fit.is_marginal:
            is_better = True
        # The rules see no fault in the failed release, so one that they pass is no safer. Only the
        # newest may help a GPU or a run-time compiler, and only an older CUDA an old driver.
        elif cause is Cause.ARCH_UNSUPPORTED or _kernel_origin(name, matrix) == "run-time":
            is_better = release == newest and parse_version(release) > failed
        else:
            is_better = parse_version(fit.cuda or "99") < parse_version(failed_fit.cuda or "0")
        if is_better and fit.is_marginal:
            marginal.append(fit)
        elif is_better:
            yield fit
    # Minor-version compatibility is better than nothing, but it never covers PTX.
    if failed_fit is None and cause is not Cause.PTX_TOO_NEW:
        yield from marginal


def _is_other_build(name: str, fit: _Fit, logged: LoggedStack, matrix: Matrix) -> bool:
    """Return whether an image with the failed release would have another build of it."""
    if _is_built_anew(name, matrix):
        return True
    if logged.cuda and fit.cuda and logged.framework in load_package_profiles()[name].pins:
        return logged.cuda != fit.cuda and bool(find_broken_rules(logged, matrix))
    # If one of the release's builds cannot run here, that one was installed.
    return any(verdict.problems for verdict in judge_package_builds(name, logged, matrix))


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


def _resolve_arguments(
    arguments: list[str], logged: LoggedStack, matrix: Matrix, *, devel: bool, vendor: bool
) -> Stack | None:
    """Return the stack that ``make`` builds for these arguments, or None if it refuses them."""
    try:
        request = Request.parse(arguments, devel=devel)
        resolution = resolve(request, logged.target, vendor=vendor, matrix=matrix)
    except BadInputError:
        return None
    stack = resolution.stack
    if stack is None or not resolution.compatible or resolution.needs_base:
        return None
    has_no_nvcc = devel and parse_version(stack.cuda or FIRST_NVCC) < parse_version(FIRST_NVCC)
    return None if has_no_nvcc else stack


def _explain(name: str, stack: Stack, logged: LoggedStack, *, devel: bool) -> str:
    sentences = []
    failed = logged.packages.get(name)
    chosen = stack.packages.get(name)
    if failed and chosen and parse_version(chosen) != Version(failed.public):
        sentences.append(f"Change {name} {failed} to {chosen}.")
    if chosen:
        sentences.append(f"The command below builds an image with {stack}.")
    else:
        sentences.append(f"The command below chooses a release of {name} by its wheel.")
    sentences += ask_for_target_flags(logged.target)
    if devel:
        sentences.append("It includes nvcc for its CUDA, and a compatible C++ compiler.")
    return " ".join([*sentences, *mention_wsl(logged)])
