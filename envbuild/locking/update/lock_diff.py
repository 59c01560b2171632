"""List the differences between two locks."""

from msgspec import Struct

from envbuild.locking.update.requested_changes import locked_python_release
from envbuild.model.conda_package import CondaPackage
from envbuild.model.lock import Lock, LockedFile

_LockedPackage = LockedFile | CondaPackage


class LockDifference(Struct, frozen=True):
    """The versions of one package or component in two locks. None means that a lock lacks it."""

    name: str
    before: str | None
    after: str | None


def diff_locks(before: Lock, after: Lock) -> list[LockDifference]:
    """List the differences: first Python, CUDA, cuDNN and the base image, then packages by name."""
    python = LockDifference("python", before.stack.python, after.stack.python)
    if python.before == python.after:
        python = LockDifference(
            "python", locked_python_release(before), locked_python_release(after)
        )
    components = [
        python,
        LockDifference("cuda", before.stack.cuda, after.stack.cuda),
        LockDifference("cudnn", before.stack.cudnn, after.stack.cudnn),
        LockDifference("base", before.base, after.base),
    ]
    # A different Python has different conda dependencies, and listing those would only add noise.
    same_python = python.before == python.after
    old_packages = _packages_by_name(before, with_python_dependencies=same_python)
    new_packages = _packages_by_name(after, with_python_dependencies=same_python)
    for name in sorted(old_packages.keys() | new_packages.keys()):
        components.append(_compare_package(name, old_packages.get(name), new_packages.get(name)))
    return [component for component in components if component.before != component.after]


def _packages_by_name(lock: Lock, *, with_python_dependencies: bool) -> dict[str, _LockedPackage]:
    conda_packages = lock.toolkit + lock.conda if with_python_dependencies else lock.toolkit
    packages: dict[str, _LockedPackage] = {f"{p.name} (conda)": p for p in conda_packages}
    return packages | {entry.name: entry for entry in lock.distributions}


def _compare_package(
    name: str, old: _LockedPackage | None, new: _LockedPackage | None
) -> LockDifference:
    if old is None or new is None or old.version != new.version or old.sha256 == new.sha256:
        return LockDifference(name, old.version if old else None, new.version if new else None)
    # The version is the same but the file is not, so show what tells the files apart.
    if old.file == new.file:
        old_detail, new_detail = f"sha256 {old.sha256[:12]}", f"sha256 {new.sha256[:12]}"
    else:
        old_detail, new_detail = old.file, new.file
    return LockDifference(name, f"{old.version} ({old_detail})", f"{new.version} ({new_detail})")
