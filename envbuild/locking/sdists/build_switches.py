"""Find the variables that turn CUDA on in a package's build, and tell it the architectures."""

import re
from collections.abc import Mapping

from envbuild.locking.sdists.source_package import SourcePackage
from envbuild.matrix.package_schema import SourceBuild
from envbuild.matrix.tables import Matrix
from envbuild.model.lock import CudaNeed

_CUDA_OPTION_ON = re.compile(r"(?i)-D(\w*(?:CUDA|CUBLAS))=on\b")


def find_source_build(name: str, version: str, matrix: Matrix) -> SourceBuild | None:
    """Return the matrix's row on how to build this release with CUDA, if it has one."""
    package = matrix.package_named(name)
    rows = package.source_builds if package else ()
    return next((row for row in rows if row.covers(version)), None)


def find_cuda_need(
    name: str, source: SourcePackage, variables: Mapping[str, str], matrix: Matrix
) -> CudaNeed | None:
    """Return whether a source package's wheel must have kernels, may have them, or has none.

    ``variables`` are the user's ``--build-env``, which may turn CUDA off.
    """
    package = matrix.package_named(name)
    row = find_source_build(name, source.version, matrix)
    is_forced_off = variables.get("FORCE_CUDA") == "0"
    if package is None or row is None:
        detected = source.description.cuda
        return "optional" if detected and is_forced_off else detected
    if is_forced_off or _turns_option_off(row, variables):
        return None
    return "optional" if package.kernels == "run-time" else "required"


def make_build_switches(
    name: str, version: str, architectures: str, matrix: Matrix
) -> dict[str, str]:
    """Return the variables of a package's row, filled in for architectures like ``8.0;9.0+PTX``."""
    row = find_source_build(name, version, matrix)
    if row is None:
        return {}
    numbers = architectures.replace(".", "").replace("+PTX", "").split(";")
    # Machine code for 8.0 also runs on 8.6 and 8.9.
    generations = dict.fromkeys(f"{number[:-1]}0" for number in numbers)
    values = {"architectures": ";".join(numbers), "generations": ";".join(generations)}
    return {name: value.format_map(values) for name, value in sorted(row.variables.items())}


def _turns_option_off(row: SourceBuild, variables: Mapping[str, str]) -> bool:
    """Return whether the user's ``CMAKE_ARGS`` undo the option with which the row enables CUDA."""
    for option in _CUDA_OPTION_ON.findall(row.variables.get("CMAKE_ARGS", "")):
        is_off = rf"-D ?{option}(:BOOL)?=(?i:off|0|no?|false)\b"
        if re.search(is_off, variables.get("CMAKE_ARGS", "")):
            return True
    return False
