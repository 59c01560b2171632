"""What a user wants changed in a lock."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from packaging.requirements import Requirement

from envbuild.compatibility.requested_frameworks import owner
from envbuild.locking.solvers.query import ConflictError
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import floors, in_series, parse_series, series, version
from envbuild.model.lock import Lock
from envbuild.model.request import Request, applies
from envbuild.util.errors import BadInputError

_PINS = {"python": "Python", "cuda": "CUDA", "cudnn": "cuDNN"}


class Changes(NamedTuple):
    frameworks: tuple[Requirement, ...]
    """Those that go through the matrix."""
    packages: tuple[Requirement, ...]
    python: str | None
    """This and the next two are None where the lock has what is wanted."""
    cuda: str | None
    cudnn: str | None


def changes_of(texts: Sequence[str], lock: Lock) -> Changes:
    items = list(map(Requirement, Request.parse(texts).requirements))
    known, stack = GLOBAL, lock.stack
    python = _pin("python", items, python_of(lock), known.pythons)
    if python and series(python) not in known.pythons:
        raise ConflictError(
            f"No image has Python {python}.", f"There is {', '.join(known.pythons)}."
        )
    cuda = _pin("cuda", items, stack.cuda, known.toolkits)
    cudnn = _pin("cudnn", items, stack.cudnn, (row.cudnn for row in known.cudnn))
    rest = [i for i in items if i.name not in _PINS and applies(i, series(python or stack.python))]
    ours = tuple(item for item in rest if is_fitted(item.name, lock))
    return Changes(ours, tuple(item for item in rest if item not in ours), python, cuda, cudnn)


def python_of(lock: Lock) -> str:
    """The release, where the stack has only the series."""
    found = next((package.version for package in lock.conda if package.name == "python"), "")
    whole = found.replace(".", "").isdecimal() and series(found) == lock.stack.python
    return found if whole else lock.stack.python


def is_fitted(name: str, lock: Lock) -> bool:
    """Whether the matrix decides on a package. A lock's CPU build is a package like any other."""
    framework = owner(name)
    if framework is None or framework.name in lock.stack.frameworks:
        return framework is not None
    return all(wheel.name != name for wheel in lock.distributions)


def goes_up(changes: Changes, lock: Lock) -> bool:
    """Whether the first change that moves anything asks for something newer."""
    had = {wheel.name: wheel.version for wheel in lock.distributions}
    for item in (*changes.frameworks, *changes.packages):
        framework = GLOBAL.framework_named(item.name)
        before = had.get(item.name) or (framework and lock.stack.frameworks.get(framework.name))
        if before and not item.specifier.contains(version(before), prereleases=True):
            return any(floor >= version(before) for floor in floors(item.specifier))
    pairs = ((changes.python, lock.stack.python), (changes.cuda, lock.stack.cuda))
    return all(version(new) >= version(old) for new, old in pairs if new and old)


def _pin(
    name: str, items: Sequence[Requirement], current: str | None, known: Iterable[str]
) -> str | None:
    """``python==3.10`` means the series, and ``python<3.10`` the nearest one that will do."""
    mine = [item for item in items if item.name == name]
    if any(item.url or item.extras for item in mine):
        raise BadInputError(f"{name} takes only a version.", f"Write it like {name}==1.2")
    clauses = [clause for item in mine for clause in item.specifier]
    exact = [parse_series(c.version, _PINS[name], "1.2") for c in clauses if c.operator == "=="]

    def suits(release: str) -> bool:
        ranges = (clause.contains(release) for clause in clauses if clause.operator != "==")
        return all(in_series(release, pin) for pin in exact) and all(ranges)

    if not clauses or (current and suits(current)):
        return None
    if len(clauses) == len(exact) == 1 and (name != "python" or "." in str(exact[0])):
        return exact[0]
    allowed = sorted(filter(suits, known), key=version)
    if not allowed:
        raise ConflictError(f"No known {_PINS[name]} satisfies {' and '.join(map(str, mine))}.")
    later = [release for release in allowed if current and version(release) > version(current)]
    return later[0] if later else allowed[-1]
