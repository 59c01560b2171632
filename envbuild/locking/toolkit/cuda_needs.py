"""Find out which of CUDA's libraries each package of a solution needs, and of which CUDA."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from packaging.requirements import Requirement

from envbuild.compatibility.requested_frameworks import find_owning_framework
from envbuild.locking.sdists.build_switches import find_cuda_need, find_source_build
from envbuild.locking.sdists.source_package import SourcePackage
from envbuild.locking.solvers.interface import ChosenFiles
from envbuild.matrix.schema import matches_patterns
from envbuild.matrix.tables import Matrix, library_stem
from envbuild.matrix.versions import parse_version
from envbuild.model.gpu_binary import WheelScan
from envbuild.model.request import Request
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
    files: ChosenFiles,
    sources: Mapping[str, SourcePackage],
    scans: Mapping[str, WheelScan],
    request: Request,
    matrix: Matrix,
    *,
    optional_builds: bool,
) -> list[CudaNeeds]:
    """Return the needs of each wheel in ``files``, and each source package, that uses CUDA.

    ``optional_builds`` includes the source packages that could also be built for the CPU alone.
    """
    requested = {Requirement(text).name for text in request.requirements}
    needs = []
    for name, file in sorted(files.items()):
        if is_cuda_component(name, matrix) or find_owning_framework(name, matrix):
            continue
        scan = scans.get(name) or WheelScan()
        sonames, majors = _list_loaded_libraries(name, file.version, matrix)
        is_certain = bool(sonames) or name in requested
        sonames += _list_scanned_libraries(name, scan, matrix)
        wheel_needs = _read_sonames(name, file.version, sonames, majors, matrix)
        built_with = _find_build_series(name, file.version, scan, matrix)
        if built_with or wheel_needs.has_libraries:
            needs.append(wheel_needs._replace(built_with=built_with, is_certain=is_certain))

    for name, source in sorted(sources.items()):
        need = find_cuda_need(name, source, dict(request.build_env), matrix)
        row = find_source_build(name, source.version, matrix)
        if need == "required" or (need and (row or optional_builds)):
            sonames, majors = _list_loaded_libraries(name, source.version, matrix)
            sonames += row.sonames if row else (*source.description.cuda_libraries, DRIVER_LIBRARY)
            source_needs = _read_sonames(name, source.version, sonames, majors, matrix)
            libraries = source_needs.libraries | {"libcudart"}
            needs.append(source_needs._replace(libraries=libraries, nvcc=row.cuda if row else ""))
    return needs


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


def _find_build_series(name: str, version: str, scan: WheelScan, matrix: Matrix) -> str | None:
    """Return the CUDA series that a wheel was built with, or the oldest if there are several."""
    if matrix.is_optional(name, "kernels"):
        return None
    release = matrix.find_release(name, version)
    versions = [binary.compiler for binary in scan.binaries]
    if release and release.cuda:
        versions = [release.cuda]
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
