"""How each source is built: with which tools, which compiler, and for which GPUs."""

import datetime
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec import structs
from packaging.specifiers import SpecifierSet

from envbuild.compatibility.requested_frameworks import owner
from envbuild.locking.lock_entries import entry
from envbuild.locking.sdists import nvcc
from envbuild.locking.sdists.stub_wheels import UNKNOWN_VERSION, Source
from envbuild.locking.solvers.query import ConflictError, Query
from envbuild.locking.solvers.resolvelib_solver import parsed
from envbuild.locking.solvers.solver import Solver
from envbuild.matrix.tables import GLOBAL
from envbuild.model.lock import STACK_LAYERS, Lock, Recipe, Wheel
from envbuild.model.request import Request, applies
from envbuild.model.target import Target
from envbuild.util.errors import BadInputError, did_you_mean

# Older releases cannot be driven as a backend, whatever the day.
_UNDATED = ("setuptools", "wheel", "packaging")
# It refuses much that was written before this day, and its forerunner knows no later Python.
_CYTHON_3, _OLDER_CYTHON = datetime.date(2023, 7, 17), 'cython<3; python_version < "3.13"'


class Wishes(NamedTuple):
    """What the user says about building."""

    variables: Mapping[str, str] = {}
    network: tuple[str, ...] = ()

    @classmethod
    def of(cls, request: Request) -> "Wishes":
        return cls(dict(request.build_env), request.build_network)


def source_entry(name: str, source: Source, wishes: Wishes, wheels: Collection[str]) -> Wheel:
    """Its recipe is still to be fitted to the stack. ``wheels`` names those of the lock."""
    said = source.description
    variables = dict(wishes.variables)
    if source.origin != "index" and any("scm" in t or "vcs" in t for t in said.build_requires):
        # It would ask git, and is built without the history.
        variables.setdefault("SETUPTOOLS_SCM_PRETEND_VERSION", said.version or UNKNOWN_VERSION)
    imported = (package for package in said.imports if package in wheels)
    is_older = source.day is not None and source.day < _CYTHON_3
    uses_cython = any(item.name == "cython" for item in parsed(said.build_requires))
    caps = [_OLDER_CYTHON] if is_older and uses_cython else []
    is_worked_on = source.editable and source.origin == "local" and not source.subdirectory
    recipe = Recipe(
        origin=source.origin,
        requires=tuple(dict.fromkeys([*said.build_requires, *imported, *caps])),
        subdirectory=source.subdirectory,
        editable=source.editable,
        mounted=source.mounted,
        cuda=said.cuda and ("optional" if variables.get("FORCE_CUDA") == "0" else said.cuda),
        variables=dict(sorted(variables.items())),
        network=name in wishes.network,
        precompile=is_worked_on and said.compiled,
    )
    release = said.version or UNKNOWN_VERSION
    return Wheel(
        name, release, source.file, source.sha256, source.size, "built", source.url, recipe
    )


def fitted(lock: Lock, target: Target, solver: Solver, glibc: str) -> Lock:
    """The lock with its sources' tools and its compiler chosen for its stack."""
    built = lock.layer("built")
    if not (built or lock.devel):
        return structs.replace(lock, compiler=())
    capabilities = nvcc.architectures(lock.stack, target) if nvcc.is_available(lock) else ""
    tools: dict[tuple[str, ...], tuple[Wheel, ...]] = {}

    def complete(file: Wheel) -> Wheel:
        if not (recipe := file.recipe):
            return file
        if recipe.requires not in tools:
            tools[recipe.requires] = _tools(file.name, recipe.requires, lock, solver)
        recipe = structs.replace(
            recipe,
            tools=tools[recipe.requires],
            architectures=capabilities if recipe.cuda and capabilities else None,
        )
        return structs.replace(file, recipe=recipe)

    nvcc.require(lock)
    result = structs.replace(lock, sdists=tuple(map(complete, lock.sdists)))
    return structs.replace(result, compiler=nvcc.packages(result, solver.sources, glibc))


def unused_wishes(lock: Lock, wishes: Wishes) -> list[str]:
    built = [file.name for file in lock.layer("built")]
    if unknown := [name for name in wishes.network if name not in built]:
        raise BadInputError(
            f"--build-network names {unknown[0]}, which is not built from source.",
            did_you_mean(unknown[0], built) if built else "Leave the flag out.",
        )
    idle = wishes.variables and not built
    return ["Nothing is built from source, so --build-env has no effect."] if idle else []


def is_held(name: str) -> bool:
    """Whether what is compiled against a package works only with that very release."""
    return name == "numpy" or owner(name) is not None


def _tools(name: str, requires: Iterable[str], lock: Lock, solver: Solver) -> tuple[Wheel, ...]:
    """What its build needs on top of the framework. That and NumPy are the lock's own."""
    python = lock.stack.python
    held = {w.name: w for w in lock.wheels if is_held(w.name)}
    frameworks = tuple(package for package in held if GLOBAL.framework_named(package))
    wanted = [i for i in parsed(requires) if applies(i, python) and not i.url]
    wanted = [item for item in wanted if not GLOBAL.framework_named(item.name)]
    for item in wanted:
        item.marker, item.specifier = None, SpecifierSet() if item.name in held else item.specifier
    pins = [f"{n}==={wheel.version}" for n, wheel in held.items() if n not in frameworks]
    undated = (*_UNDATED, *held)
    query = Query([*map(str, wanted)], pins, python, lock.vendor_variant, frameworks, undated)
    try:
        solved = solver.wheels(
            query if lock.vendor_variant in _locals(pins) else query._replace(variant=None)
        )
    except ConflictError as error:
        raise ConflictError(
            f"{name} cannot get what builds it. {error.message}", error.hint
        ) from error
    there = {wheel.file for wheel in lock.wheels if wheel.layer in STACK_LAYERS}
    new = sorted(package for package, found in solved.items() if found.file not in there)
    return tuple(entry(n, solved[n], "tools", None, solver.index.web) for n in new)


def _locals(pins: Iterable[str]) -> set[str]:
    return {pin.partition("+")[2] for pin in pins}
