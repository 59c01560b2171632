"""Check that the frameworks load the right CUDA libraries.

A certificate shows the result as the check named ``CUDA libraries``.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from packaging.specifiers import SpecifierSet

from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.versions import lower_bounds, parse_version, version_series
from envbuild.model.certificate import (
    Check,
    failed_check,
    passed_check,
    skipped_check,
    warning_check,
)
from envbuild.model.lock import Lock
from envbuild.model.stack import Stack
from envbuild.verification.audit.details import join_first_few
from envbuild.verification.audit.duplicate_libraries import find_loaded_conflicts
from envbuild.verification.framework_info import (
    FrameworkInfo,
    ImportReport,
    LoadedLibrary,
    read_import_report,
    versions_agree,
)
from envbuild.verification.inspected_stack import InspectedStack
from envbuild.verification.observations import Observations, find_cause

_CHECK_NAME = "CUDA libraries"
_LIBRARIES_IN_SUMMARY = ("cudart", "cublas", "cudnn")
_RUNTIME_PACKAGE = re.compile("cuda-cudart|cuda-runtime|cudatoolkit")


def list_base_sonames(lock: Lock, frameworks: Sequence[FrameworkInfo]) -> list[str]:
    """Return the sonames of the CUDA libraries that the user's base image must provide.

    A soname is a name such as ``libcublas.so.12``. The list is empty unless the lock takes CUDA
    from the base image.
    """
    cuda, cudnn = lock.stack.cuda, lock.stack.cudnn
    if not lock.cuda_from_base or cuda is None:
        return []
    if all("cuda" in info.bundled for info in frameworks):
        return []
    major = parse_version(cuda).major
    if parse_version(cuda) <= parse_version("10.0"):
        sonames = [f"lib{name}.so.{cuda}" for name in ("cudart", "cublas", "cufft", "curand")]
    else:
        # The runtime's soname has the minor version in CUDA 10, and is 11.0 throughout CUDA 11.
        runtime_suffix = {10: cuda, 11: "11.0"}.get(major, major)
        sonames = [f"libcudart.so.{runtime_suffix}", f"libcublas.so.{major}"]
    if cudnn and not all("cudnn" in info.bundled for info in frameworks):
        sonames.append(f"libcudnn.so.{parse_version(cudnn).major}")
    return sonames


def check_cuda_libraries(inspected: InspectedStack, observations: Observations) -> Check:
    """Check that the CUDA libraries that the frameworks load are the ones in the lock.

    If there is no lock, check that those libraries do not conflict with each other. In both cases,
    also check that nothing would be missing on a GPU.
    """
    reports = []
    for info in inspected.frameworks:
        report = read_import_report(info.name, observations)
        if report is None:
            return skipped_check(_CHECK_NAME, "the framework does not import")
        reports.append((info, report))
    if any(report.cpu_only for _, report in reports):
        return skipped_check(_CHECK_NAME, "the framework was built without CUDA")

    for info, report in reports:
        if inspected.lock:
            problems = _compare_with_lock(info, report, inspected.lock.stack, inspected.versions)
        else:
            problems = find_loaded_conflicts(info, report)
        problem = next(chain(problems, _predict_gpu_problems(info, report)), None)
        if problem:
            return failed_check(_CHECK_NAME, problem.cause, problem.message)

    warnings: list[str] = []
    for info, report in reports:
        if not report.libraries and not report.cuda:
            return skipped_check(_CHECK_NAME, f"it is not known which ones {info.name} loads")
        warnings += _list_warnings(info, report)
    if warnings:
        return warning_check(_CHECK_NAME, join_first_few(warnings, 3), Cause.LIBRARY_MISSING)
    return passed_check(
        _CHECK_NAME, "; ".join(_summarize_libraries(reports, inspected.lock is not None))
    )


def _predict_gpu_problems(info: FrameworkInfo, report: ImportReport) -> Iterator[Problem]:
    """Yield the problems that a framework would have on a GPU, although it imports without error.

    Examples are a missing library that is loaded only on a GPU, and a cuDNN that is too old.
    """
    not_found = f"on a GPU {info.name} would not find its libraries"
    for error in report.unmet:
        yield Problem(find_cause(error) or Cause.LIBRARY_MISSING, f"{not_found}: {error}")
    for fault in report.faults:
        yield Problem(find_cause(fault) or Cause.UNKNOWN, fault)
    minimum = _find_minimum_cudnn(info, report)
    loaded = report.cudnn_in_use
    if (
        minimum
        and loaded
        and parse_version(version_series(loaded)) < parse_version(version_series(minimum))
    ):
        message = f"{info.name} loads cuDNN {loaded}, and was built with {minimum}"
        yield Problem(Cause.CUDNN_MISMATCH, message)
    for part in report.cudnn_parts:
        if part.optional:
            continue
        if part.path is None:
            yield Problem(Cause.LIBRARY_MISSING, f"{not_found}: cuDNN lacks {part.soname}")
        elif part.stray:
            yield Problem(Cause.CUDNN_MISMATCH, f"cuDNN would open {part.path} of another cuDNN")
        elif part.unmet:
            yield Problem(Cause.LIBRARY_MISSING, f"{not_found}: {part.soname}: {part.unmet[0]}")


def _find_minimum_cudnn(info: FrameworkInfo, report: ImportReport) -> str | None:
    """Return the oldest cuDNN version that a framework accepts, or None if that is unknown.

    This is the version that the framework says it was built with, or else the lower bound in the
    compatibility matrix.
    """
    if report.built_with_cudnn:
        return report.built_with_cudnn
    if info.build is None or "cudnn" in info.bundled:
        return None
    bounds = lower_bounds(SpecifierSet(info.build.cudnn_range or ""))
    return str(max(bounds)) if bounds else None


def _list_warnings(info: FrameworkInfo, report: ImportReport) -> Iterator[str]:
    for error in report.lacking:
        yield f"some of {info.name}'s functions would fail: {error}"
    for part in report.cudnn_parts:
        if part.optional and (part.path is None or part.unmet or part.stray):
            yield f"cuDNN's recurrent layers would fail, since it cannot load its own {part.soname}"
    if report.advice:
        yield report.advice


def _compare_with_lock(
    info: FrameworkInfo, report: ImportReport, stack: Stack, locked_versions: Mapping[str, str]
) -> Iterator[Problem]:
    """Yield a problem for each loaded library that differs from what the lock specifies.

    A library must come from its locked package, and match the stack's CUDA or cuDNN version.
    """
    for library in report.libraries:
        if library.error:
            yield Problem(find_cause(library.error) or Cause.LIBRARY_MISSING, library.error)
            continue
        mismatch = _describe_package_mismatch(library, locked_versions)
        if mismatch:
            yield Problem(_conflict_cause(library.name), mismatch)

    # A CUDA that is bundled in the framework's wheel is checked with the framework's import.
    if stack.cuda and "cuda" not in info.bundled:
        # conda's CuPy has the runtime linked in, so its lock may have no package of it.
        if info.build or any(map(_RUNTIME_PACKAGE.search, locked_versions)):
            yield from _require_release(report, "cudart", stack.cuda)
        if any(library.name == "nvrtc" for library in report.libraries):
            yield from _require_release(report, "nvrtc", stack.cuda)
    if stack.cudnn and "cudnn" not in info.bundled:
        yield from _require_release(report, "cudnn", stack.cudnn)

    expected_cudnn = stack.cudnn
    if info.build and info.build.cudnn and "cudnn" in info.bundled:
        expected_cudnn = info.build.cudnn
    if expected_cudnn and report.cudnn and not versions_agree(report.cudnn, expected_cudnn):
        message = f"{info.name} uses cuDNN {report.cudnn}, and the lock has {expected_cudnn}"
        yield Problem(Cause.CUDNN_MISMATCH, message)


def _require_release(report: ImportReport, name: str, expected: str) -> Iterator[Problem]:
    """Yield a problem unless the framework loaded version ``expected`` of the library ``name``.

    ``name`` is a short name, such as ``cudart``. If several copies are loaded, one match is enough.
    """
    copies = [library for library in report.libraries if library.name == name]
    if not copies:
        yield Problem(Cause.LIBRARY_MISSING, f"lib{name} is absent")
    # Another major release has another soname, so it may be loaded beside the expected one.
    elif not any(_may_be_release(library, expected) for library in copies):
        actual = copies[0].version or "of another release"
        yield Problem(_conflict_cause(name), f"lib{name} is {actual}, and the lock has {expected}")


def _may_be_release(library: LoadedLibrary, expected: str) -> bool:
    if library.version:
        return versions_agree(library.version, expected)
    return any(f".so.{parse_version(expected).major}." in f"{path}." for path in library.loaded)


def _describe_package_mismatch(
    library: LoadedLibrary, locked_versions: Mapping[str, str]
) -> str | None:
    """Return an error message if a library was loaded twice, or is not the one in the lock."""
    name = f"lib{library.name}"
    other_paths = ", ".join(path for path in library.loaded if path != library.own)
    if library.own is None:
        return f"{name} was loaded twice: from {other_paths}" if len(library.loaded) > 1 else None
    if library.own not in library.loaded:
        return f"{name} was loaded from {other_paths or 'elsewhere'}, not from {library.package}"
    if other_paths:
        return f"{name} was loaded twice: from {library.package}, and from {other_paths}"
    locked = locked_versions.get(library.package, "none")
    if library.version and not library.bundled and not versions_agree(library.version, locked):
        return f"{name} is {library.version}, and the lock has {locked}"
    return None


def _conflict_cause(library_name: str) -> Cause:
    return Cause.CUDNN_MISMATCH if library_name == "cudnn" else Cause.LIBRARY_CONFLICT


def _summarize_libraries(
    reports: Sequence[tuple[FrameworkInfo, ImportReport]], has_lock: bool
) -> Iterator[str]:
    """Yield the parts of the message that is shown when the check ``CUDA libraries`` passes.

    For example, ``5 load (cudart 12.6)`` says that five libraries loaded, and gives the CUDA
    runtime's version.

    A version is shown only if the library or the framework reported it, and is never copied from
    the lock.
    """
    libraries = list(dict.fromkeys(chain.from_iterable(report.libraries for _, report in reports)))
    versioned = [library for library in libraries if library.version]
    main_versions = []
    for name in _LIBRARIES_IN_SUMMARY:
        main_versions += [
            f"{name} {library.version}" for library in versioned if library.name == name
        ]
    if main_versions:
        comparison = ", with the lock's versions" if has_lock else ""
        yield f"{len(libraries)} load{comparison} ({', '.join(main_versions)})"
    elif libraries:
        yield f"{len(libraries)} load"
    unversioned = {library.name for library in libraries} - {library.name for library in versioned}
    if unversioned:
        yield f"{', '.join(sorted(unversioned))} gave no version"

    for info, report in reports:
        reported = {"cuda": ("CUDA", report.cuda), "cudnn": ("cuDNN", report.cudnn)}
        for component in info.bundled:
            label, bundled_version = reported[component]
            if bundled_version:
                yield f"{info.name} reports its own {label} {bundled_version}"
            else:
                yield f"{info.name}'s own {label} gave no version"
        if report.plugins or report.sonames:
            yield f"{info.name} finds what it loads on a GPU"
