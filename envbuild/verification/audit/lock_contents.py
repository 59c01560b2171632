"""The check behind the level ``built``: the image holds what its lock names."""

import re
from typing import NamedTuple

from msgspec import Struct, structs
from packaging.utils import canonicalize_version

from envbuild.matrix.causes import Cause
from envbuild.model.certificate import Check, failed, passed, warning
from envbuild.model.lock import Lock, Recipe
from envbuild.verification.audit import source_builds
from envbuild.verification.framework_info import agree
from envbuild.verification.observations import Result

_NAME = "lock"


class _Wheel(Struct):
    name: str
    version: str
    conda: bool = False
    requires: tuple[str, ...] = ()


class _Installed(Struct):
    python: str
    wheels: list[_Wheel]
    conda: list[str]
    toolkit: list[str]
    debian: list[str]
    missing: list[tuple[str, str]]
    broken: list[tuple[str, str]]
    changed: list[tuple[str, str]]


class _Fault(NamedTuple):
    text: str
    cause: Cause = Cause.UNKNOWN


def check_contents(lock: Lock, result: Result) -> Check:
    if result.status != "passed":
        return result.as_failure(_NAME)
    found = _without_conda_records(lock, result.facts_as(_Installed))
    faults = _wheel_faults(lock, found)
    versions = {wheel.name: wheel.version for wheel in found.wheels}
    absent, other = source_builds.unmet(lock, {w.name: w.requires for w in found.wheels}, versions)
    faults += map(_Fault, absent)
    if sorted(found.conda) != sorted(package.sha256 for package in lock.conda):
        faults.append(_Fault("the conda packages are not the locked ones"))
    if sorted(found.toolkit) != sorted(package.sha256 for package in lock.toolkit):
        gone = any(package.sha256 not in found.toolkit for package in lock.toolkit)
        cause = Cause.LIBRARY_MISSING if gone else Cause.LIBRARY_CONFLICT
        faults.append(_Fault("the CUDA toolkit's packages are not the locked ones", cause))
    if found.python != lock.stack.python:
        faults.append(_Fault(f"Python is {found.python}, not {lock.stack.python}"))
    debian = (re.split("[:=/]", package)[0] for package in lock.apt)
    faults += [_Fault(f"Debian's {name} is absent") for name in debian if name not in found.debian]
    if faults:
        faults.sort(key=lambda fault: fault.cause is Cause.UNKNOWN)
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        return failed(_NAME, faults[0].cause, "; ".join(f.text for f in faults[:3]) + more)
    remarks = [*source_builds.not_covered(lock), *other[:3]]
    if found.changed:
        # Only a warning: some wheels are published with wrong sizes in their own records.
        name, path = found.changed[0]
        more = f", nor are {len(found.changed) - 1} more" if len(found.changed) > 1 else ""
        remarks.append(f"{path} is not the size that {name} records{more}")
    if remarks:
        return warning(_NAME, "; ".join(remarks))
    counts = f"{len(lock.wheels)} wheel{'s' * (len(lock.wheels) != 1)}"
    counts += f", {len(lock.sdists)} built from source" if lock.sdists else ""
    conda = len(lock.conda) + len(lock.toolkit)
    return passed(_NAME, f"{counts} and {conda} conda packages, as locked")


def _without_conda_records(lock: Lock, found: _Installed) -> _Installed:
    """A conda package may carry a wheel's record too, which conda does not keep true."""
    locked = {distribution.name for distribution in lock.distributions}
    theirs = {wheel.name for wheel in found.wheels if wheel.conda} - locked
    return structs.replace(
        found,
        wheels=[wheel for wheel in found.wheels if not wheel.conda or wheel.name in locked],
        missing=[file for file in found.missing if file[0] not in theirs],
        changed=[file for file in found.changed if file[0] not in theirs],
    )


def _wheel_faults(lock: Lock, found: _Installed) -> list[_Fault]:
    locked = {wheel.name: wheel.version for wheel in lock.distributions}
    faults = []
    for wheel in found.wheels:
        said, wanted = f"{wheel.name} {wheel.version}", locked.get(wheel.name)
        if wanted is None:
            faults.append(_Fault(f"{said} is not locked", _clash(wheel.name)))
        elif not _is_locked_version(wheel.version, wanted, lock.recipes.get(wheel.name)):
            faults.append(_Fault(f"{said} is there, and the lock has {wanted}", _clash(wheel.name)))
    there = {wheel.name for wheel in found.wheels}
    faults += [_Fault(f"{n} {v} is absent", _loss(n)) for n, v in locked.items() if n not in there]
    faults += [_Fault(f"{name} lacks {path}", _loss(name)) for name, path in found.missing]
    faults += [_Fault(f"{path} is cut short", _loss(name)) for name, path in found.broken]
    # Most of these load only on a GPU, so no later check would notice.
    faults += [
        _Fault(f"{path} is not the file that {name} brought", _clash(name))
        for name, path in found.changed
        if _is_cuda(name) and re.search(r"\.so(\.\d+)*$", path)
    ]
    return faults


def _is_locked_version(installed: str, locked: str, recipe: Recipe | None) -> bool:
    if recipe is None:
        return canonicalize_version(installed) == canonicalize_version(locked)
    # Outside an index, only the build script may know the version.
    if recipe.origin != "index":
        return True
    # The script may add the day, the commit or the CUDA to the release.
    return agree(installed, locked)


def _is_cuda(package: str) -> bool:
    wheels = ("nvidia-cu", "nvidia-nccl", "nvidia-nvjitlink", "nvidia-nvshmem")
    return package.startswith(wheels) or package in ("cudatoolkit", "cudnn", "nccl", "cuda-compat")


def _loss(wheel: str) -> Cause:
    return Cause.LIBRARY_MISSING if _is_cuda(wheel) else Cause.UNKNOWN


def _clash(wheel: str) -> Cause:
    if not _is_cuda(wheel):
        return Cause.UNKNOWN
    return Cause.CUDNN_MISMATCH if "cudnn" in wheel else Cause.LIBRARY_CONFLICT
