"""List the differences between two locks."""

from msgspec import Struct

from envbuild.locking.update.requested_changes import locked_python_release
from envbuild.model.conda_package import CondaPackage
from envbuild.model.debian_file import DebianFile
from envbuild.model.lock import Lock, LockedFile

_LockedPackage = LockedFile | CondaPackage | DebianFile


class LockDifference(Struct, frozen=True):
    """The versions of one package or component in two locks. None means that a lock lacks it."""

    name: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        if self.before and self.after:
            return f"{self.name} {self.before} -> {self.after}"
        return f"{self.name} {self.after} (added)" if self.after else f"{self.name} (removed)"


def diff_locks(before: Lock | None, after: Lock) -> list[LockDifference]:
    """List the differences: first Python, CUDA, cuDNN and the base image, then packages by name.

    If ``before`` is None, everything in ``after`` is new.
    """
    old_components = _list_components(before) if before else {}
    differences = [
        LockDifference(name, old_components.get(name), version)
        for name, version in _list_components(after).items()
    ]
    if before and before.stack.python == after.stack.python:
        releases = locked_python_release(before), locked_python_release(after)
        differences[0] = LockDifference("python", *releases)
    # Listing the libraries that come with another Python, or all of Debian, would only add noise.
    with_python = differences[0].before == differences[0].after
    with_debian = bool(before and before.apt and after.apt)
    old_packages = _packages_by_name(before, with_python, with_debian) if before else {}
    new_packages = _packages_by_name(after, with_python, with_debian)
    for name in sorted(old_packages.keys() | new_packages.keys()):
        differences.append(_compare_package(name, old_packages.get(name), new_packages.get(name)))
    return [difference for difference in differences if difference.before != difference.after]


def _list_components(lock: Lock) -> dict[str, str | None]:
    stack = lock.stack
    return {"python": stack.python, "cuda": stack.cuda, "cudnn": stack.cudnn, "base": lock.base}


def _packages_by_name(
    lock: Lock, with_python: bool, with_debian: bool
) -> dict[str, _LockedPackage]:
    """Return a lock's packages. The flags add Python's own libraries, and all of Debian's."""
    packages: dict[str, _LockedPackage] = {entry.name: entry for entry in lock.distributions}
    for package in (*lock.toolkit, *lock.conda):
        if with_python or package.requested or package.layer != "python" or package in lock.toolkit:
            packages[f"{package.name} (conda)"] = package
    named = {text.partition("=")[0] for text in lock.apt_requested}
    for file in lock.apt:
        if with_debian or file.name in named:
            packages[f"{file.name} (apt)"] = file
    return packages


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
