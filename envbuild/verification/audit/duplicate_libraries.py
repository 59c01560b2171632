"""Find conflicting copies of an NVIDIA library in an environment that has no lock."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.versions import parse_version
from envbuild.model.certificate import Check, failed_check, warning_check
from envbuild.verification.audit.details import join_first_few
from envbuild.verification.framework_info import FrameworkInfo, ImportReport, read_import_report
from envbuild.verification.observations import Observations

_CHECK_NAME = "CUDA packages"


class NvidiaWheelFile(Struct, frozen=True):
    """A library file that one or more of NVIDIA's wheels install."""

    path: str
    packages: tuple[str, ...]
    own: str | None
    """Which of ``packages`` wrote the file that is on disk, judging by the file's size."""


def find_loaded_conflicts(info: FrameworkInfo, report: ImportReport) -> Iterator[Problem]:
    """Yield a problem for each conflict among the CUDA libraries that a framework has loaded.

    A conflict is two releases of one library, or a cuDNN that was built for another major CUDA
    release than the framework uses.
    """
    copies_by_name = defaultdict(list)
    for library in report.libraries:
        copies_by_name[library.name].append(library)
    for name, copies in copies_by_name.items():
        releases = {(soname_major(copy.loaded[0]), copy.version) for copy in copies}
        if len(releases) > 1:
            paths = " and ".join(copy.loaded[0] for copy in copies)
            message = f"{info.name} loads two releases of lib{name}: {paths}"
            yield Problem(Cause.LIBRARY_CONFLICT, message)
    for cudnn in copies_by_name["cudnn"]:
        if cudnn.cuda and info.cuda and int(cudnn.cuda) != parse_version(info.cuda).major:
            message = (
                f"{info.name} is for CUDA {info.cuda}, and loads a cuDNN for CUDA "
                f"{cudnn.cuda}: {cudnn.loaded[0]}"
            )
            yield Problem(Cause.LIBRARY_CONFLICT, message)


def check_nvidia_wheels(
    files: Sequence[NvidiaWheelFile],
    frameworks: Sequence[FrameworkInfo],
    observations: Observations,
) -> Iterator[Check]:
    """Yield a failure or a warning if NVIDIA's wheels conflict.

    There are three kinds of conflict: two wheels install the same file, two wheels have different
    releases of one library, or a framework loads a system copy of a library instead of the wheel's.
    """
    loaded_by: dict[str, FrameworkInfo] = {}
    for info in frameworks:
        report = read_import_report(info.name, observations)
        if report:
            loaded_by |= {library.loaded[0]: info for library in report.libraries}

    warnings = []
    for file in files:
        if len(file.packages) <= 1:
            continue
        packages = " and ".join(file.packages)
        user = loaded_by.get(file.path)
        if user and _is_for_other_cuda(file.own, user.cuda):
            detail = (
                f"{packages} both install {posixpath.basename(file.path)}, "
                f"so {user.name} (CUDA {user.cuda}) loads that of {file.own}"
            )
            yield failed_check(_CHECK_NAME, Cause.LIBRARY_CONFLICT, detail)
            return
        warnings.append(f"{packages} overwrite each other's files")
    warnings += _describe_duplicate_wheels(files)
    warnings += _describe_shadowed_wheels(files, loaded_by)
    if warnings:
        yield warning_check(_CHECK_NAME, join_first_few(warnings, 3), Cause.LIBRARY_CONFLICT)


def soname_major(path: str) -> str:
    """Return the major version in a library's file name, such as ``12`` for libcublas.so.12.6.4."""
    return path.rpartition(".so.")[2].partition(".")[0]


def _is_for_other_cuda(package: str | None, cuda: str | None) -> bool:
    """Return whether a package's name is for a different major CUDA release than ``cuda``.

    For example, ``nvidia-cudnn-cu13`` with CUDA 12.6 gives True.
    """
    suffix = re.search(r"-cu([0-9]+)$", package or "")
    return bool(cuda and suffix and not cuda.startswith(f"{suffix[1]}."))


def _describe_duplicate_wheels(files: Sequence[NvidiaWheelFile]) -> Iterator[str]:
    packages_by_library = defaultdict(set)
    for file in files:
        if file.own and len(file.packages) == 1:
            library = posixpath.basename(file.path).partition(".")[0]
            packages_by_library[library].add(file.own)
    for packages in packages_by_library.values():
        if len(packages) > 1:
            yield f"{' and '.join(sorted(packages))} are releases of the same library"


def _describe_shadowed_wheels(
    files: Sequence[NvidiaWheelFile], loaded_by: Mapping[str, FrameworkInfo]
) -> Iterator[str]:
    wheel_paths = {file.path for file in files}
    package_by_soname = {posixpath.basename(file.path): file.own for file in files if file.own}
    for path, info in loaded_by.items():
        soname = f"{posixpath.basename(path).partition('.so.')[0]}.so.{soname_major(path)}"
        if soname in package_by_soname and path not in wheel_paths:
            yield f"{info.name} loads {path}, and not the one of {package_by_soname[soname]}"
