"""Find and solve NVIDIA's wheels for a set of CUDA libraries."""

from collections.abc import Collection, Iterable, Sequence

from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ChosenFiles, ConflictError, SolverQuery, exact_pins
from envbuild.locking.stack_search.search_state import StackChoice
from envbuild.locking.toolkit.cuda_needs import CudaNeeds
from envbuild.matrix.schema import CudaWheel, matches_patterns
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, version_series
from envbuild.nvidia.packages import is_cuda_component, is_nvidia_package

_METAPACKAGE = "cuda-toolkit"
# NVIDIA's Python bindings load the libraries of their own major version.
_BINDINGS = "cuda-bindings"
_WITH_BINDINGS = (_BINDINGS, "cuda-python")
# These wheels have the version of the CUDA release that they are from.
_VERSIONED_AS_CUDA = ("cudart", "nvrtc")


def find_library_wheels(libraries: Collection[str], cuda: str, matrix: Matrix) -> list[CudaWheel]:
    """Return the wheels that have these libraries, such as ``libcublas``, for a CUDA series."""
    return [
        row
        for row in matrix.cuda_wheels
        if row.cuda == parse_version(cuda).major
        and any(matches_patterns(library, row.libraries) for library in libraries)
    ]


def list_default_libraries(matrix: Matrix) -> frozenset[str]:
    """Return the libraries of an image for which the user asked for CUDA itself."""
    return frozenset(row.libraries.split()[0] for row in matrix.cuda_wheels if row.default)


def find_solved_series(files: ChosenFiles, matrix: Matrix) -> str | None:
    """Return the CUDA series of the NVIDIA wheels among ``files``, if their versions show it."""
    for row in matrix.cuda_wheels:
        if row.extra not in _VERSIONED_AS_CUDA or row.wheel not in files:
            continue
        version = files[row.wheel].version
        # NVIDIA reserves a name with a placeholder such as 0.0.1.dev5.
        if parse_version(version).major == row.cuda:
            return version_series(version)
    return None


def has_own_libraries(needs: CudaNeeds, files: ChosenFiles, matrix: Matrix) -> bool:
    """Return whether ``files`` has all of a package's libraries, of a major that it can use."""
    for major in needs.majors or ():
        wheels = find_library_wheels(needs.libraries, str(major), matrix)
        if wheels and all(row.wheel in files for row in wheels):
            return True
    return False


def _cudnn_requirement(cudnn: str, cuda: str) -> str:
    """Return the requirement for a cuDNN release. An index may lack it, so older patches do too."""
    release = parse_version(cudnn)
    wheel = f"nvidia-cudnn-cu{parse_version(cuda).major}"
    return f"{wheel}>={release.major}.{release.minor},<={release}"


def solve_library_wheels(
    wheels: Sequence[CudaWheel],
    cudnn: str | None,
    cuda: str,
    choice: StackChoice,
    resolver: DependencyResolver,
    preferred: Sequence[str],
) -> ChosenFiles:
    """Return the files to add to ``choice`` for these wheels of a CUDA series, and for cuDNN.

    No file of ``choice`` changes. The pins in ``preferred`` are kept if they still fit.
    """
    matrix = resolver.matrix
    present = {n: f for n, f in choice.files.items() if is_cuda_component(n, matrix)}
    constraints = exact_pins(present) + choice.requirements.stack_query.constraints
    others = [row.wheel for row in wheels if not row.extra]
    if cudnn:
        others.append(_cudnn_requirement(cudnn, cuda))

    def solve(requirements: list[str], pins: Sequence[str]) -> ChosenFiles:
        query = SolverQuery(
            requirements,
            [*constraints, *pins],
            choice.python,
            exempt_from_as_of=_list_nvidia_names(cuda, matrix),
            overrides=choice.requirements.stack_query.overrides,
        )
        return resolver.solve(query)

    def solve_series(pins: Sequence[str]) -> ChosenFiles:
        files = solve(_series_requirements(wheels, cuda) + others, pins)
        # NVIDIA's wheels depend on each other with no version, which would give a later series.
        needed = [row for row in matrix.cuda_wheels if row.wheel in files.keys() - present.keys()]
        return solve(_series_requirements(needed, cuda) + others, pins)

    try:
        files = solve_series(preferred)
    except ConflictError:
        if not preferred:
            raise
        files = solve_series(())
    return {n: file for n, file in files.items() if n not in choice.files and n != _METAPACKAGE}


def move_to_series(
    cuda: str, choice: StackChoice, resolver: DependencyResolver, *, with_bindings: bool
) -> ChosenFiles:
    """Return the files of ``choice``, with the NVIDIA wheels that its packages need from ``cuda``.

    Raise ``ConflictError`` if the packages do not allow that series. ``with_bindings`` also moves
    NVIDIA's Python bindings to its major version.
    """
    matrix = resolver.matrix
    major = parse_version(cuda).major
    has_other_series = find_solved_series(choice.files, matrix) not in (None, cuda)
    bindings = choice.files.get(_BINDINGS) if with_bindings else None
    has_other_bindings = bindings and parse_version(bindings.version).major != major
    if not (has_other_series or has_other_bindings):
        return choice.files

    def is_moved(name: str) -> bool:
        if name in _WITH_BINDINGS:
            return bool(has_other_bindings)
        # NVIDIA's other products, such as DALI, keep the release and the file that were chosen.
        is_in_toolkit = name == _METAPACKAGE or any(row.wheel == name for row in matrix.cuda_wheels)
        is_component = is_nvidia_package(name, matrix) and is_cuda_component(name, matrix)
        return is_in_toolkit or is_component

    others = {name: file for name, file in choice.files.items() if not is_moved(name)}
    wheels = [
        row
        for row in matrix.cuda_wheels
        if row.wheel in choice.files and row.cuda == major
        # nvJitLink must be at least as new as the libraries, and packages ask for later ones.
        if row.extra != "nvjitlink"
    ]
    query = choice.requirements.full_query()
    query = query._replace(
        requirements=query.requirements + _series_requirements(wheels, cuda),
        exempt_from_as_of=(*query.exempt_from_as_of, *_list_nvidia_names(cuda, matrix)),
    )
    constraints = exact_pins(others)
    if has_other_bindings:
        constraints.append(f"{_BINDINGS}=={major}.*")
    solved = resolver.solve(query.with_constraints(constraints))
    if _METAPACKAGE not in choice.files:
        solved.pop(_METAPACKAGE, None)
    return others | {n: file for n, file in solved.items() if n not in others}


def _series_requirements(wheels: Iterable[CudaWheel], cuda: str) -> list[str]:
    extras = sorted({row.extra for row in wheels if row.extra})
    return [f"{_METAPACKAGE}[{','.join(extras)}]=={cuda}.*"] if extras else []


def _list_nvidia_names(cuda: str, matrix: Matrix) -> tuple[str, ...]:
    """Return the packages that envbuild adds. They may be newer than the ``--as-of`` date."""
    cudnn = f"nvidia-cudnn-cu{parse_version(cuda).major}"
    return (_METAPACKAGE, cudnn, *(row.wheel for row in matrix.cuda_wheels))
