"""Find out which of CUDA's libraries each package of a solution needs, and of which CUDA."""

from collections.abc import Iterable
from typing import NamedTuple

from packaging.requirements import Requirement

from envbuild.compatibility.toolkit import asks_for_toolkit
from envbuild.locking.sdists.build_switches import find_cuda_need, find_source_build
from envbuild.locking.sdists.nvcc import calls_nvcc
from envbuild.locking.sdists.source_package import SourcePackage
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.stack_search.search_state import SolvedWheels
from envbuild.matrix.schema import matches_patterns
from envbuild.matrix.tables import Matrix, library_stem
from envbuild.matrix.versions import parse_version
from envbuild.model.gpu_binary import WheelScan
from envbuild.model.target import Target
from envbuild.nvidia.packages import is_cuda_component

DRIVER_LIBRARY = "libcuda"


class CudaNeeds(NamedTuple):
    """What one package needs of CUDA."""

    package: str
    version: str
    libraries: frozenset[str]
    """The libraries' bare names, such as ``libcublas``."""
    majors: frozenset[int] | None = None
    """The major CUDA versions that the package can use. None if any will do."""
    cudnn: str | None = None
    """The major cuDNN version that it needs, if it needs cuDNN."""
    built_with: str | None = None
    """The CUDA series that compiled its kernels, if the wheel shows it."""
    nvcc: str | None = None
    """A specifier for the CUDA series whose nvcc can build it. None if it is not compiled."""
    links_libraries: bool = False
    """Whether a binary links to the libraries, and does not only open them by name."""
    runs_nvcc: bool = False
    """Whether it calls nvcc at run time."""
    is_guessed: bool = False
    """True if the libraries are only those that an unknown package's build scripts name."""
    is_certain: bool = True
    """False for a dependency that only its binaries speak for, since those may be plug-ins."""

    @property
    def is_compiled(self) -> bool:
        """Whether the package is built from source, with nvcc."""
        return self.nvcc is not None

    @property
    def has_libraries(self) -> bool:
        """Whether the package needs a library that does not come with the driver."""
        return bool(self.cudnn or self.libraries - {DRIVER_LIBRARY})

    def __str__(self) -> str:
        return f"{self.package} {self.version}"

    def allows_major(self, cuda: str) -> bool:
        """Return whether the package can use the libraries of this CUDA series."""
        return self.majors is None or parse_version(cuda).major in self.majors


def find_cuda_needs(
    solved: SolvedWheels, target: Target, resolver: DependencyResolver
) -> list[CudaNeeds]:
    """Return the needs of each wheel and source package that uses CUDA, except the frameworks'."""
    request, matrix = solved.request, resolver.matrix
    files, sources = resolver.split_off_stubs(solved.choice.files)
    requested = {Requirement(text).name for text in request.requirements}
    needs = []
    for name, file in sorted(files.items()):
        if name in solved.stack_packages or is_cuda_component(name, matrix):
            continue
        scan = solved.scans.get(name) or WheelScan()
        sonames, majors = _list_loaded_libraries(name, file.version, matrix)
        is_certain = bool(sonames) or name in requested
        sonames += _list_scanned_libraries(name, scan, matrix)
        wheel_needs = _read_sonames(name, file.version, sonames, majors, matrix)._replace(
            built_with=_find_build_series(name, scan, matrix),
            links_libraries=any(library_stem(s) != DRIVER_LIBRARY for s in scan.linked_libraries),
            runs_nvcc=calls_nvcc(name, file.version, matrix),
            is_certain=is_certain,
        )
        if wheel_needs.built_with or wheel_needs.has_libraries:
            needs.append(wheel_needs)

    has_framework = bool(solved.choice.candidate.parts)
    wants_gpu = has_framework or target.capabilities or asks_for_toolkit(request)
    for name, source in sorted(sources.items()):
        need = find_cuda_need(name, source, dict(request.build_env), matrix)
        is_known = find_source_build(name, source.version, matrix) is not None
        is_turned_off = ("FORCE_CUDA", "0") in request.build_env
        if need == "required" or (need and not is_turned_off and (is_known or wants_gpu)):
            source_needs = _find_source_needs(name, source, matrix)
            if not has_framework:
                libraries = source_needs.libraries | {"libcudart", DRIVER_LIBRARY}
                source_needs = source_needs._replace(libraries=libraries)
            needs.append(source_needs)
    return needs


def _find_source_needs(name: str, source: SourcePackage, matrix: Matrix) -> CudaNeeds:
    row = find_source_build(name, source.version, matrix)
    sonames, majors = _list_loaded_libraries(name, source.version, matrix)
    sonames += row.sonames if row else source.description.cuda_libraries
    needs = _read_sonames(name, source.version, sonames, majors, matrix)
    return needs._replace(nvcc=row.cuda if row else "", is_guessed=row is None)


def _list_loaded_libraries(name: str, version: str, matrix: Matrix) -> tuple[list[str], set[int]]:
    """Return the libraries that the matrix says a release opens, and their major CUDA versions."""
    package = matrix.package_named(name)
    rows = [row for row in package.libraries if row.covers(version)] if package else []
    sonames = [soname for row in rows for soname in row.sonames]
    return sonames, {int(row.cuda) for row in rows if row.cuda}


def _list_scanned_libraries(name: str, scan: WheelScan, matrix: Matrix) -> tuple[str, ...]:
    if matrix.is_optional(name, "libraries"):
        return ()
    # A soname among a binary's strings is weak evidence: many packages only probe for a library.
    if scan.binaries and matrix.package_named(name) is None:
        return scan.linked_libraries + scan.loaded_libraries
    return scan.linked_libraries


def _find_build_series(name: str, scan: WheelScan, matrix: Matrix) -> str | None:
    """Return the CUDA series that a wheel was built with, or the oldest if there are several."""
    if matrix.is_optional(name, "kernels"):
        return None
    versions = [binary.compiler for binary in scan.binaries]
    known = [each for each in versions if each and each in matrix.toolkits]
    return min(known, key=parse_version, default=None)


def _read_sonames(
    name: str, version: str, sonames: Iterable[str], known_majors: set[int], matrix: Matrix
) -> CudaNeeds:
    """Turn sonames into needs. A soname's number tells which major CUDA versions have that file.

    A wheel may have a binary for each major version, and then names several versions of a library.
    """
    libraries = set()
    cudnn_majors = []
    majors_by_library: dict[str, set[int]] = {}
    for soname in sonames:
        library = library_stem(soname)
        number = soname.partition(".so.")[2].partition(".")[0]
        if library.startswith("libcudnn"):
            cudnn_majors += [int(number)] if number.isdecimal() else []
            continue
        rows = [row for row in matrix.cuda_wheels if matches_patterns(library, row.libraries)]
        if rows or library == DRIVER_LIBRARY:
            libraries.add(library)
        if rows and number.isdecimal():
            majors = {row.cuda for row in rows if row.soname == int(number)}
            # The table has only the CUDA versions with wheels. Before those, sonames followed CUDA.
            majors_by_library.setdefault(library, set()).update(majors or {int(number)})

    limits = [majors for majors in (known_majors, *majors_by_library.values()) if majors]
    allowed = None
    if limits:
        allowed = frozenset(set.intersection(*limits) or limits[0])
    cudnn = str(max(cudnn_majors)) if cudnn_majors else None
    return CudaNeeds(name, version, frozenset(libraries), allowed, cudnn)
