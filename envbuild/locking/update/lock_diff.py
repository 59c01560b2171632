"""What sets two locks apart."""

from msgspec import Struct

from envbuild.indexes.conda_forge import CondaPackage
from envbuild.locking.update.requested_changes import python_of
from envbuild.model.lock import Lock, Wheel

_Entry = Wheel | CondaPackage


class Change(Struct, frozen=True):
    """None stands for absent."""

    name: str
    before: str | None
    after: str | None


def difference(before: Lock, after: Lock) -> list[Change]:
    """Python, CUDA and cuDNN, and then the packages by name."""
    old, new = before.stack, after.stack
    pythons = (old.python, new.python)
    if old.python == new.python:
        pythons = (python_of(before), python_of(after))
    stack = [
        Change("python", *pythons),
        Change("cuda", old.cuda, new.cuda),
        Change("cudnn", old.cudnn, new.cudnn),
        Change("base", before.base, after.base),
    ]
    # The libraries under another Python are all other ones, which says nothing more.
    had, has = (_entries(lock, pythons[0] == pythons[1]) for lock in (before, after))
    packages = [_change(name, had.get(name), has.get(name)) for name in sorted({*had, *has})]
    return [change for change in stack + packages if change.before != change.after]


def _entries(lock: Lock, with_python: bool) -> dict[str, _Entry]:
    conda = (*lock.toolkit, *(lock.conda if with_python else ()))
    found: dict[str, _Entry] = {f"{package.name} (conda)": package for package in conda}
    return found | {wheel.name: wheel for wheel in lock.distributions}


def _change(name: str, old: _Entry | None, new: _Entry | None) -> Change:
    if not (old and new) or old.version != new.version or old.sha256 == new.sha256:
        return Change(name, old.version if old else None, new.version if new else None)
    marks = (old.file, new.file)
    if old.file == new.file:
        marks = (f"sha256 {old.sha256[:12]}", f"sha256 {new.sha256[:12]}")
    return Change(name, f"{old.version} ({marks[0]})", f"{new.version} ({marks[1]})")
