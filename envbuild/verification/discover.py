"""Find out what an environment with no lock contains, from its packages and binaries."""

import glob
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct
from packaging.version import InvalidVersion

from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.schema import Build, Framework
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import is_in_range, parse_version, version_series
from envbuild.model.certificate import Check, failed_check, warning_check
from envbuild.model.stack import Stack
from envbuild.model.target import Machine
from envbuild.nvidia import forward_compatibility
from envbuild.nvidia.packages import is_cuda_component
from envbuild.util.errors import UnavailableError
from envbuild.util.progress import Progress
from envbuild.verification.audit.cuda_compat import find_compat_series
from envbuild.verification.audit.device_code import read_binaries
from envbuild.verification.audit.duplicate_libraries import NvidiaWheelFile, check_nvidia_wheels
from envbuild.verification.audit.framework_kernels import judge_frameworks
from envbuild.verification.find_python import ProbedPython
from envbuild.verification.framework_info import (
    FrameworkInfo,
    ImportReport,
    get_essential_patterns,
    read_import_report,
    select_framework_packages,
    versions_agree,
)
from envbuild.verification.inspected_stack import InspectedStack
from envbuild.verification.observations import Observations, run_jobs
from envbuild.verification.package_info import PackageInfo, find_workload, list_known_packages
from envbuild.verification.runtime import Runtime

_UNKNOWN_RELEASE = "0"
_CUDA_PACKAGE = re.compile(r"(nvidia-)?cuda-(runtime|cudart|nvrtc)(-cu[0-9]+)?|cudatoolkit")


class _PackageCensus(Struct):
    """The installed packages, as reported by the probe named ``census``."""

    python: str
    versions: dict[str, str]
    named: list[str]
    """The packages that the user seems to have installed directly, not as dependencies."""
    compiled: list[str]
    """The packages that contain GPU code, or a compiled extension that links to a framework."""
    nvidia: list[NvidiaWheelFile]
    conda: frozenset[str] = frozenset()
    """The packages that conda installed."""


def discover_stack(
    runtime: Runtime, python: ProbedPython, progress: Progress, matrix: Matrix
) -> InspectedStack:
    """Find out which stack is installed in an image or environment that has no lock.

    This lists the packages, and imports each framework once, with no GPU, to learn its version and
    the versions of its CUDA and cuDNN.
    """
    rows = [matrix.frameworks[name] for name in python.frameworks if name in matrix.frameworks]
    # The release is not known yet, so scan for the essential binaries of every release.
    patterns_by_framework = {}
    for row in rows:
        patterns = list(row.essential)
        for build in row.builds:
            patterns += build.essential
        patterns_by_framework[row.name] = list(dict.fromkeys(patterns))
    plan: dict[str, object] = {
        "census": True,
        "driver files": True,
        "frameworks": patterns_by_framework,
        "capabilities": [],
    }
    observations = run_jobs(runtime, plan, progress=progress)
    return inspect_observations(rows, observations, matrix, uses_toolkit=runtime.uses_toolkit)


def inspect_observations(
    rows: Sequence[Framework],
    observations: Observations,
    matrix: Matrix,
    *,
    uses_toolkit: bool = True,
) -> InspectedStack:
    """Work out the installed stack from the results of the probes that ``discover_stack`` ran.

    ``rows`` are the compatibility matrix's entries for the installed frameworks.
    """
    result = observations["census"]
    if result.status != "passed":
        raise UnavailableError(f"The packages could not be listed: {result.detail}.")
    census = result.parse_facts(_PackageCensus)
    installed = [_identify_framework(row, census.versions, observations, matrix) for row in rows]
    frameworks, checks = _choose_frameworks(installed, census, observations)
    requested = _infer_requested(census, rows, frameworks, matrix)
    nvcc = observations["nvcc"].facts.get("release")
    packages = list_known_packages(
        census.versions, requested, matrix, has_framework=bool(installed), nvcc=nvcc
    )
    has_gpu_code = any(not is_cuda_component(name, matrix) for name in census.compiled)
    if not (installed or packages or has_gpu_code):
        detail = f"none of {', '.join(matrix.frameworks)} is installed, nor any other GPU package"
        checks.append(failed_check("frameworks", Cause.UNKNOWN, detail))
    checks += check_nvidia_wheels(census.nvidia, frameworks, observations)

    cudnn = None
    for info in frameworks:
        report = read_import_report(info.name, observations)
        if report and report.cudnn_in_use:
            cudnn = report.cudnn_in_use
            break
    cuda = max((info.cuda for info in frameworks if info.cuda), key=parse_version, default=None)
    if not installed:
        has_only_toolkit = all(package.is_toolkit for package in packages)
        cuda = nvcc if has_only_toolkit and nvcc else _find_installed_cuda(census.versions)
    stack = Stack(
        {info.name: info.version for info in frameworks},
        census.python,
        cuda,
        cudnn,
        _name_stack_packages(packages, matrix),
    )
    cuda_compat = find_compat_series(observations, matrix, uses_toolkit=uses_toolkit)

    def find_problems(machine: Machine) -> tuple[Problem, ...]:
        [machine] = forward_compatibility.with_compat_driver([machine], cuda_compat)
        return judge_frameworks(stack, frameworks, observations, machine, matrix).problems

    return InspectedStack(
        matrix=matrix,
        stack=stack,
        frameworks=tuple(frameworks),
        requested=requested,
        versions=census.versions,
        find_problems=find_problems,
        cuda_compat=cuda_compat,
        discovery_checks=tuple(checks),
        packages=packages,
        conda_packages=census.conda,
    )


def _find_installed_cuda(versions: Mapping[str, str]) -> str | None:
    """Return the series of the installed CUDA runtime or NVRTC, unless there are several majors."""
    found = [version for name, version in versions.items() if _CUDA_PACKAGE.fullmatch(name)]
    if len({version.partition(".")[0] for version in found}) != 1:
        return None
    return version_series(max(found, key=parse_version))


def _name_stack_packages(packages: Sequence[PackageInfo], matrix: Matrix) -> dict[str, str]:
    """Return the packages' versions by plain name, such as ``cudf`` for ``cudf-cu12``."""
    versions: dict[str, str] = {}
    for package in packages:
        row = matrix.package_named(package.name)
        if not package.is_toolkit:
            versions.setdefault(row.name if row else package.name, package.version)
    return versions


def _choose_frameworks(
    installed: Sequence[FrameworkInfo], census: _PackageCensus, observations: Observations
) -> tuple[list[FrameworkInfo], list[Check]]:
    """Return the frameworks to verify, and a warning for each framework that is skipped.

    A framework is skipped if it needs a licence or was built without CUDA. If that would skip every
    framework, none is skipped.
    """
    chosen = []
    warnings = []
    for info in installed:
        name = f"import {info.framework.module}"
        label = f"{info.name} {info.version}"
        report = read_import_report(info.name, observations)
        packages = select_framework_packages(info.framework, census.versions)
        # If a GPU build is installed too, the CPU build has overwritten it, and that must fail.
        has_gpu_package = any(re.search("-(gpu|cu)", package) for package in packages)
        if info.framework.licence_variable:
            warnings.append(
                warning_check(name, f"{label} needs a licence to start, and was not checked")
            )
        elif report and report.cpu_only and not has_gpu_package:
            detail = f"{label} was built without CUDA, and was not checked"
            warnings.append(warning_check(name, detail, Cause.CPU_ONLY_BUILD))
        else:
            chosen.append(info)
    if not chosen:
        return list(installed), []
    return chosen, warnings


def _infer_requested(
    census: _PackageCensus,
    rows: Sequence[Framework],
    frameworks: Sequence[FrameworkInfo],
    matrix: Matrix,
) -> tuple[str, ...]:
    """Guess which packages the user asked for, since there is no lock to say so.

    These are the packages that were installed directly, and the frameworks' companions, such as
    torchvision. Only known GPU packages, and those with GPU code or a framework extension, are
    returned. The frameworks and CUDA's own packages are left out.
    """
    candidates = set(census.named)
    for info in frameworks:
        candidates.update(info.framework.companions)
    for row in rows:
        candidates.difference_update(
            select_framework_packages(row, [*census.versions, *census.named])
        )
    known = [name for name in census.versions if matrix.package_named(name) or find_workload(name)]
    return tuple(
        name
        for name in dict.fromkeys([*census.compiled, *known])
        if name in candidates and not is_cuda_component(name, matrix)
    )


def _identify_framework(
    framework: Framework, versions: Mapping[str, str], observations: Observations, matrix: Matrix
) -> FrameworkInfo:
    """Find a framework's installed release, and the closest build in the compatibility matrix.

    ``versions`` maps each installed package to its version.
    """
    report = read_import_report(framework.name, observations)
    packages = select_framework_packages(framework, versions)
    if report:
        release = _normalize_release(report.version)
    elif packages:
        release = _normalize_release(versions[packages[0]])
    else:
        release = _UNKNOWN_RELEASE
    if report and report.cpu_only:
        return FrameworkInfo(framework, None, release, None, framework.essential)

    cuda = _find_cuda_series(report, versions) if report else None
    build = _choose_build(framework, release, cuda, packages)
    if build and not cuda:
        cuda = build.cuda[0]
    essential = _choose_essential_patterns(framework, build, observations, matrix)
    return FrameworkInfo(framework, build, release, cuda, essential)


def _normalize_release(text: str) -> str:
    """Reduce a version to its release numbers: ``2.5.0a0+git1234`` gives ``2.5.0``.

    A MATLAB release, such as ``R2024b``, is returned unchanged. An invalid version gives ``0``.
    """
    if re.fullmatch(r"R[0-9]{4}[ab]", text):
        return text
    try:
        return ".".join(map(str, parse_version(text).release))
    except InvalidVersion:
        return _UNKNOWN_RELEASE


def _choose_build(
    framework: Framework, release: str, cuda: str | None, packages: Sequence[str]
) -> Build | None:
    if release == _UNKNOWN_RELEASE:
        return None
    builds = [build for build in framework.builds if versions_agree(build.version, release)]
    if cuda:
        builds = [
            build
            for build in builds
            if parse_version(build.cuda[0]).major == parse_version(cuda).major
        ]

    def score_build(build: Build) -> tuple[bool, bool, bool]:
        has_this_cuda = cuda is not None and is_in_range(cuda, build.cuda)
        return build.package in packages, has_this_cuda, build.index == "default"

    return max(builds, key=score_build, default=None)


def _find_cuda_series(report: ImportReport, versions: Mapping[str, str]) -> str | None:
    """Return the CUDA series that a framework uses, such as ``12.6``, or None if it is unknown.

    The version of the loaded CUDA runtime is preferred to the version that the framework says it
    was built for.
    """
    library_versions = {library.name: library.version for library in report.libraries}
    cuda = library_versions.get("cudart") or report.cuda or library_versions.get("nvrtc")
    if cuda:
        return version_series(cuda)
    # Before CUDA 12, the runtime reports its version only if there is a driver.
    runtime = next((library for library in report.libraries if library.name == "cudart"), None)
    if runtime is None:
        return None
    package_version = versions.get(runtime.package) if "cuda" in runtime.package else None
    number = re.search(r"[0-9]+\.[0-9]+", package_version or runtime.loaded[0].split(".so.")[-1])
    return number[0] if number else None


def _choose_essential_patterns(
    framework: Framework, build: Build | None, observations: Observations, matrix: Matrix
) -> tuple[str, ...]:
    """Return glob patterns for the binaries that contain a framework's GPU kernels.

    Three sources are tried in order. The first is the compatibility matrix's patterns for this
    build, if they match the installed files. The second is any patterns of the framework's other
    releases that match. The last is the paths of the GPU binaries that the framework loaded on
    import, apart from NVIDIA's libraries.
    """
    expected = get_essential_patterns(framework, build)
    binaries = read_binaries(observations[f"{framework.name} kernels"])
    matched = dict.fromkeys(
        binary.pattern for binary in binaries if binary.pattern and binary.kernels
    )
    are_matched = [pattern in matched for pattern in expected]
    # If the matrix knows this build, one match confirms its patterns. A pattern that matches
    # nothing then means that a binary is missing, which the audit must report.
    if all(are_matched) or (build and any(are_matched)):
        return expected
    if matched:
        return tuple(matched)
    report = read_import_report(framework.name, observations)
    loaded = report.binaries if report else ()
    own_paths = [
        binary.path
        for binary in loaded
        if binary.kernels and not matrix.find_library_role(binary.file)
    ]
    return tuple(map(glob.escape, own_paths)) or expected
