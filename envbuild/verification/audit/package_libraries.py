"""Check that a package with GPU code finds the CUDA libraries that it needs.

A certificate shows the result as a check named after the package, such as
``torchvision libraries``.
"""

import posixpath
from collections.abc import Iterator, Sequence

from msgspec import Struct

from envbuild.compatibility.device_code import judge_binary
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import Matrix, library_stem
from envbuild.model.certificate import Check, failed_check, passed_check, warning_check
from envbuild.model.gpu_binary import GpuBinary
from envbuild.model.target import Machine, Target
from envbuild.model.verdict import FITS, Verdict, combine_verdicts
from envbuild.verification.audit.details import join_first_few
from envbuild.verification.audit.duplicate_libraries import soname_major
from envbuild.verification.framework_info import read_import_report
from envbuild.verification.inspected_stack import InspectedStack
from envbuild.verification.observations import JobResult, Observations


class _NeededLibrary(Struct, frozen=True):
    soname: str
    path: str | None
    """The file that the dynamic loader would use, if it finds one."""
    linked: bool
    """True if the library is linked to the binary, and False if it is opened with dlopen."""

    @property
    def stem(self) -> str:
        """The library's name without its version."""
        return library_stem(self.soname)


class _TracedBinary(Struct):
    path: str
    needs: list[_NeededLibrary]


class _LibraryTrace(Struct):
    gpu_binaries: tuple[_TracedBinary, ...] = ()
    opened: tuple[_NeededLibrary, ...] = ()
    """The libraries that the compatibility matrix says the package opens by name."""
    libraries: tuple[GpuBinary, ...] = ()
    """Those of the needed libraries that were found and that contain GPU kernels."""


def check_package_libraries(
    package: str,
    binaries: Sequence[GpuBinary],
    inspected: InspectedStack,
    target: Target,
    observations: Observations,
) -> Iterator[Check]:
    """Check that the NVIDIA libraries that a package needs are found, and run on the target.

    Yield nothing if the package's binaries need none of NVIDIA's libraries.
    """
    name = f"{package} libraries"
    result = _find_trace(package, observations)
    if result.status != "passed":
        yield warning_check(name, f"they could not be traced: {result.detail}")
        return
    trace = result.parse_facts(_LibraryTrace)
    paths = {binary.path for binary in binaries}
    needs_by_binary = []
    for traced in trace.gpu_binaries:
        if traced.path in paths:
            needs_by_binary.append(
                [need for need in traced.needs if inspected.matrix.find_library_role(need.soname)]
            )
    if trace.opened:
        # Whichever binary is used, the package opens these.
        needs_by_binary = [[*needs, *trace.opened] for needs in needs_by_binary or [[]]]
    if not any(needs_by_binary):
        return
    verdict = combine_verdicts(
        judge_needed_libraries(package, machine, inspected, observations)
        for machine in target.machines
    )
    if verdict.problems:
        yield failed_check(name, verdict.problems[0].cause, verdict.problems[0].message)
    else:
        yield _check_libraries_are_found(package, needs_by_binary, inspected, target, observations)


def judge_needed_libraries(
    package: str, machine: Machine, inspected: InspectedStack, observations: Observations
) -> Verdict:
    """Judge whether the essential libraries that a package finds, such as cuBLAS, run on a machine.

    If it finds several releases of a library, it is enough that one of them runs.
    """
    cuda, matrix = inspected.stack.cuda, inspected.matrix
    releases_by_stem: dict[str, list[GpuBinary]] = {}
    for library in find_essential_needs(package, observations, matrix):
        releases_by_stem.setdefault(library_stem(library.file), []).append(library)
    for releases in releases_by_stem.values():
        verdicts = [judge_binary(release, machine, cuda, matrix) for release in releases]
        if all(verdict.problems for verdict in verdicts):
            return verdicts[0]
    return FITS


def find_essential_needs(
    package: str, observations: Observations, matrix: Matrix
) -> list[GpuBinary]:
    """Return the essential NVIDIA libraries that a package needs and finds."""
    libraries = _find_trace(package, observations).parse_facts(_LibraryTrace).libraries
    return [each for each in libraries if matrix.find_library_role(each.file) == "essential"]


def _find_trace(package: str, observations: Observations) -> JobResult:
    # Prefer the list of needed libraries that was made after importing the package, because the
    # import may load libraries from folders that the dynamic loader does not search.
    result = observations[f"import {package}"]
    return result if result.status == "passed" else observations[f"{package} libraries"]


def _check_libraries_are_found(
    package: str,
    needs_by_binary: Sequence[Sequence[_NeededLibrary]],
    inspected: InspectedStack,
    target: Target,
    observations: Observations,
) -> Check:
    name = f"{package} libraries"
    needs = [need for binary_needs in needs_by_binary for need in binary_needs]
    # A package may have a build for each CUDA, or try several releases. One release is enough.
    found_stems = {need.stem for need in needs if need.path}
    not_found = [need for need in needs if need.stem not in found_stems]
    if not not_found:
        return passed_check(
            name, f"it finds {join_first_few(need.soname for need in needs if need.path)}"
        )

    loaded_by = {
        need: _find_loading_framework(need.soname, inspected, observations) for need in not_found
    }
    missing = [need for need in not_found if not loaded_by[need]]
    if not missing:
        sonames = join_first_few(need.soname for need in not_found)
        detail = f"it finds {sonames} only once {loaded_by[not_found[0]]} has loaded it"
        return warning_check(name, detail, Cause.LIBRARY_MISSING)

    detail = f"on a GPU it would not find {join_first_few(need.soname for need in missing)}"
    wheels = _suggest_wheels(missing, needs)
    if wheels:
        detail += f". Add {' and '.join(wheels)} to the requirements"
    if inspected.is_for_gpu(target) and _cannot_run_without(
        package, missing, needs_by_binary, inspected.matrix
    ):
        return failed_check(name, Cause.LIBRARY_MISSING, detail)
    return warning_check(name, detail, Cause.LIBRARY_MISSING)


def _cannot_run_without(
    package: str,
    missing: Sequence[_NeededLibrary],
    needs_by_binary: Sequence[Sequence[_NeededLibrary]],
    matrix: Matrix,
) -> bool:
    missing_and_linked = {need for need in missing if need.linked}
    no_binary_loads = all(missing_and_linked.intersection(needs) for needs in needs_by_binary)
    if no_binary_loads:
        return True
    if matrix.is_optional(package, "libraries"):
        return False
    return any(matrix.find_library_role(need.soname) == "essential" for need in missing)


def _find_loading_framework(
    soname: str, inspected: InspectedStack, observations: Observations
) -> str | None:
    """Return the name of a framework that loads the library ``soname`` on import, or None.

    A package that cannot find the library by itself still works if that framework is imported
    first.
    """
    for info in inspected.frameworks:
        report = read_import_report(info.name, observations)
        if report is None:
            continue
        paths = [path for library in report.libraries for path in library.loaded]
        paths += [binary.path for binary in report.binaries]
        paths += [part.path for part in report.cudnn_parts if part.path]
        if any(f"{posixpath.basename(path)}.".startswith(f"{soname}.") for path in paths):
            return info.name
    return None


def _suggest_wheels(
    missing: Sequence[_NeededLibrary], needs: Sequence[_NeededLibrary]
) -> list[str]:
    """Return the pip requirements that would install a missing cuBLAS or cuDNN.

    An example is ``nvidia-cublas-cu12``. ``needs`` has all the libraries that a package needs,
    which show its CUDA version, and ``missing`` has those that were not found.
    """
    # The major version in cuBLAS's soname is that of its CUDA. The wheels start at CUDA 11.
    cublas = next((need for need in needs if need.stem.startswith("libcublas")), None)
    cuda = soname_major(cublas.soname) if cublas else ""
    if not cuda.isdigit() or int(cuda) < 11:
        return []
    wheels = []
    for need in missing:
        if need.stem.startswith("libcublas"):
            # From CUDA 13 on, the wheel's name has no suffix.
            wheels.append(
                f"nvidia-cublas-cu{cuda}" if int(cuda) < 13 else f"'nvidia-cublas=={cuda}.*'"
            )
        elif need.stem.startswith("libcudnn"):
            # A soname without a version leaves cuDNN's release open.
            major = soname_major(need.soname)
            wheels.append(
                f"'nvidia-cudnn-cu{cuda}=={major}.*'"
                if major.isdigit()
                else f"nvidia-cudnn-cu{cuda}"
            )
    return list(dict.fromkeys(wheels))
