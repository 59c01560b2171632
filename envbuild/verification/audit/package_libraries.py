"""The check ``NAME libraries``: whether a GPU package finds the CUDA libraries that it needs."""

import posixpath
from collections.abc import Iterator, Sequence

from msgspec import Struct

from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import GLOBAL, library_stem
from envbuild.model.certificate import Check, failed, passed, warning
from envbuild.model.target import Target
from envbuild.verification.audit import package_checks
from envbuild.verification.audit.device_code import Binary, listed
from envbuild.verification.framework_info import described
from envbuild.verification.inspected_stack import Environment
from envbuild.verification.observations import Observations


class _Need(Struct, frozen=True):
    soname: str
    path: str | None
    """The file that the loader would take, if it finds one."""
    linked: bool
    """Otherwise the binary opens it by name, at run time."""

    @property
    def stem(self) -> str:
        return library_stem(self.soname)

    @property
    def role(self) -> str | None:
        return GLOBAL.role_of(self.soname)


class _TracedBinary(Struct):
    path: str
    needs: list[_Need]


class _Trace(Struct):
    gpu_binaries: tuple[_TracedBinary, ...] = ()
    libraries: tuple[Binary, ...] = ()
    """The files that were found for them, where those hold device code."""


def check_package_libraries(
    package: str, own: Sequence[Binary], env: Environment, target: Target, seen: Observations
) -> Iterator[Check]:
    """There is no check for a package that needs none of NVIDIA's libraries."""
    name = f"{package} libraries"
    result = seen[f"import {package}"]
    if result.status != "passed":
        result = seen[name]
    if result.status != "passed":
        yield warning(name, f"they could not be traced: {result.detail}")
        return
    trace = result.facts_as(_Trace)
    own_paths = {binary.path for binary in own}
    needs_by_binary = [
        [need for need in binary.needs if need.role]
        for binary in trace.gpu_binaries
        if binary.path in own_paths
    ]
    if any(needs_by_binary):
        yield (
            _check_library_kernels(name, trace.libraries, env, target)
            or _check_found(package, needs_by_binary, env, target, seen)
        )


def _check_library_kernels(
    name: str, libraries: Sequence[Binary], env: Environment, target: Target
) -> Check | None:
    """A failure if an essential library, in every release that was found, does not run."""
    releases: dict[str, list[Binary]] = {}
    for library in libraries:
        if library.role == "essential":
            releases.setdefault(library_stem(library.file), []).append(library)
    for machine in target.machines:
        for files in releases.values():
            verdicts = [
                package_checks.judge_binary(file, env.stack.cuda, machine) for file in files
            ]
            if all(verdict.problems for verdict in verdicts):
                problem = verdicts[0].problems[0]
                return failed(name, problem.cause, problem.message)
    return None


def _check_found(
    package: str,
    needs_by_binary: Sequence[Sequence[_Need]],
    env: Environment,
    target: Target,
    seen: Observations,
) -> Check:
    name = f"{package} libraries"
    needs = [need for binary_needs in needs_by_binary for need in binary_needs]
    # A package may have a build for each CUDA, or try several releases. One is enough.
    found_stems = {need.stem for need in needs if need.path}
    unfound = [need for need in needs if need.stem not in found_stems]
    if not unfound:
        return passed(name, f"it finds {listed(need.soname for need in needs if need.path)}")
    loaders = {need: _framework_that_loads(need.soname, env, seen) for need in unfound}
    missing = [need for need in unfound if not loaders[need]]
    if not missing:
        sonames = listed(need.soname for need in unfound)
        detail = f"it finds {sonames} only once {loaders[unfound[0]]} has loaded it"
        return warning(name, detail, Cause.LIBRARY_MISSING)

    detail = f"on a GPU it would not find {listed(need.soname for need in missing)}"
    if wheels := [wheel for need in missing if (wheel := _wheel_with(need, needs))]:
        detail += f". Add {' and '.join(dict.fromkeys(wheels))} to the requirements"
    # With neither a framework nor a target, nothing says that the image is meant for a GPU.
    is_for_a_gpu = bool(env.subjects or target.machines)
    if is_for_a_gpu and _cannot_run_without(package, missing, needs_by_binary):
        return failed(name, Cause.LIBRARY_MISSING, detail)
    return warning(name, detail, Cause.LIBRARY_MISSING)


def _cannot_run_without(
    package: str, missing: Sequence[_Need], needs_by_binary: Sequence[Sequence[_Need]]
) -> bool:
    linked = {need for need in missing if need.linked}
    if all(linked.intersection(needs) for needs in needs_by_binary):
        return True
    if GLOBAL.is_optional(package, "libraries"):
        return False
    return any(need.role == "essential" for need in missing)


def _framework_that_loads(soname: str, env: Environment, seen: Observations) -> str | None:
    """A framework that loads this library from a place where the loader does not look."""
    for subject in env.subjects:
        description = described(subject, seen)
        if description is None:
            continue
        paths = [path for library in description.libraries for path in library.loaded]
        paths += [binary.path for binary in description.binaries]
        paths += [part.path for part in description.cudnn_parts if part.path]
        if any(f"{posixpath.basename(path)}.".startswith(f"{soname}.") for path in paths):
            return subject.name
    return None


def _wheel_with(need: _Need, needs: Sequence[_Need]) -> str | None:
    """The requirement for NVIDIA's wheel of cuBLAS or cuDNN. cuBLAS has its CUDA's number."""
    cublas = next((other for other in needs if other.stem.startswith("libcublas")), None)
    cuda = _major(cublas.soname) if cublas else ""
    if not cuda.isdigit() or int(cuda) < 11:
        return None
    if need.stem.startswith("libcublas"):
        # From CUDA 13 on, its name has no suffix.
        return f"nvidia-cublas-cu{cuda}" if int(cuda) < 13 else f"'nvidia-cublas=={cuda}.*'"
    if need.stem.startswith("libcudnn"):
        return f"'nvidia-cudnn-cu{cuda}=={_major(need.soname)}.*'"
    return None


def _major(soname: str) -> str:
    return soname.partition(".so.")[2].partition(".")[0]
