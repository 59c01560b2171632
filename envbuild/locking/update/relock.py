"""Changing some of a lock, and holding the rest still."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import msgspec
from msgspec import structs

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.cuda_providers import links_nccl
from envbuild.compatibility.requested_frameworks import owner
from envbuild.indexes.conda_forge import CondaPackage
from envbuild.indexes.settings import Sources
from envbuild.locking import conda_packages
from envbuild.locking.create_lock import glibc_for, variables_of
from envbuild.locking.lock_cache import with_direct_wheels
from envbuild.locking.lock_entries import cudnn_of, entry, layer_of
from envbuild.locking.sdists.build_recipes import Wishes, fitted, is_held, source_entry
from envbuild.locking.sdists.direct_sources import expand
from envbuild.locking.solvers.query import ConflictError
from envbuild.locking.solvers.resolvelib_solver import allows, found_of
from envbuild.locking.solvers.solve_pinned import StuckError
from envbuild.locking.solvers.solver import Solver
from envbuild.locking.update.pinned_files import unlisted
from envbuild.locking.update.requested_changes import Changes, changes_of, python_of
from envbuild.locking.update.stacks import Restack
from envbuild.locking.update.wheels import Rewheel, Solved
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version
from envbuild.model.lock import Lock, Wheel, parse_lock
from envbuild.model.request import Request
from envbuild.model.target import Machine, Target
from envbuild.util.errors import BadInputError
from envbuild.util.progress import SILENT, Progress

# How far a framework is moved for another package's sake.
_MAX_RELEASES = 20


def relock(
    lock: Lock,
    changes: Sequence[str],
    target: Target,
    sources: Sources,
    progress: Progress = SILENT,
    *,
    include: Sequence[str] = (),
) -> Lock:
    """The lock with these requirements met, which may also name ``python``, ``cuda`` or ``cudnn``.

    Raises ``IncompatibleError`` where a framework's new release does not exist or fit the target,
    and ``ConflictError`` where the changes cannot be had.
    """
    asked = Request.parse(changes, include=include)
    solver = Solver(with_direct_wheels(sources, asked), glibc_for(lock), None)
    asked, remarks = expand(asked, solver, progress)
    wanted = changes_of(asked.requirements, lock)
    stacks = Restack(lock, wanted, target, vendor=sources.vendor_allowed)
    best = stacks.best()
    if best is stacks.own and _is_met(wanted, lock):
        return lock
    progress.step("Locking packages")
    wheels = Rewheel(lock, stacks.own, wanted, stacks.python, solver)
    solved = _solve(best, stacks, wheels)
    # A framework that comes in as a dependency must fit the target like one that was named.
    if brought := _unplanned(solved, lock):
        return relock(lock, [*changes, *brought], target, sources, include=include)
    result = _restacked(_with_files(solved, wheels), solved.candidate, wheels)
    result = _refitted(
        structs.replace(result, notes=(*result.notes, *remarks)), lock, target, solver
    )
    return parse_lock(msgspec.json.encode(result), "What the index offers")


def _refitted(lock: Lock, old: Lock, target: Target, solver: Solver) -> Lock:
    """Its sources keep their tools and their GPUs, unless they or what they stand on changed."""

    def ground(each: Lock) -> object:
        return each.stack, each.layer("built"), [w for w in each.wheels if is_held(w.name)]

    if ground(lock) == ground(old):
        return lock
    listed = ";".join(recipe.architectures or "" for recipe in old.recipes.values())
    if before := sorted(set(listed.replace("+PTX", "").split(";")) - {""}):
        machines = [*target.machines, *(Machine(compute_capability=each) for each in before)]
        target = Target.of(machines, "given")
    return fitted(lock, target, solver, glibc_for(lock))


def _is_met(changes: Changes, lock: Lock) -> bool:
    had = {wheel.name: unlisted(wheel) for wheel in lock.distributions}
    asked = [i for i in changes.frameworks if i.extras or not GLOBAL.framework_named(i.name)]
    return not changes.python and all(
        item.name in had and allows(item, had[item.name]) and not (item.url or item.extras)
        for item in (*asked, *changes.packages)
    )


def _solve(best: Candidate, stacks: Restack, wheels: Rewheel) -> Solved:
    """On the best stack, or failing that on another release of a framework that is in the way."""
    try:
        return wheels.solve(best)
    except StuckError as error:
        involved = [framework.name for name in error.names if (framework := owner(name))]
        for candidate in islice(stacks.others(involved, best), _MAX_RELEASES):
            with suppress(ConflictError):
                return wheels.solve(candidate)
        raise


def _unplanned(solved: Solved, lock: Lock) -> list[str]:
    planned = {*lock.stack.frameworks, *(part.framework.name for part in solved.candidate.parts)}
    new = solved.files.keys() - solved.shared - {wheel.name for wheel in lock.distributions}
    others = (f for f in GLOBAL.frameworks.values() if f.name not in planned)
    return [name for framework in others for name in sorted(framework.packages & new)]


def _with_files(solved: Solved, wheels: Rewheel) -> Lock:
    lock, changes, python = wheels.lock, wheels.changes, wheels.python
    before = {wheel.name: wheel for wheel in lock.distributions}
    direct = {item.name: item.url for item in changes.packages if item.url}
    alike = (python == "2.7") == (lock.stack.python == "2.7")
    plain = {n for n, f in solved.files.items() if f.tags and not wheels.solver.source_of(f.url)}

    def locked(name: str) -> Wheel:
        found, old = found_of(solved.files[name]), before.get(name)
        if source := wheels.solver.source_of(found.url):
            held = old.recipe.variables if old and old.recipe else {}
            return source_entry(name, source, Wishes(held), plain)
        if old and old.recipe and not found.url:
            return old
        layer = layer_of(name, found, solved.shared, python)
        if old and alike and not old.recipe and (old.layer == "source") == found.is_source:
            layer = old.layer
        if old and old.file == found.file and name not in direct:
            return structs.replace(old, layer=layer)
        return entry(name, found, layer, direct.get(name), wheels.solver.index.web)

    with ThreadPoolExecutor(8) as pool:
        files = list(pool.map(locked, sorted(solved.files)))
    named = {item.name for item in (*changes.frameworks, *changes.packages)}
    named |= {build.package for _, build in solved.candidate.parts}
    requested = {*lock.requested, *(named - before.keys())} & solved.files.keys()
    return structs.replace(
        lock,
        requested=tuple(sorted(requested)),
        wheels=tuple(file for file in files if not file.is_source),
        sdists=tuple(file for file in files if file.is_source),
    )


def _restacked(lock: Lock, candidate: Candidate, wheels: Rewheel) -> Lock:
    """Everything but the wheels, each part as it was unless the new stack needs another."""
    old, own, python = wheels.lock, wheels.own, wheels.python
    stack = structs.replace(old.stack, python=python)
    if candidate is not own:
        stack, builds = candidate.stack(python), [build for _, build in candidate.parts]
        compat = _compat(candidate, old)
        image = next((build.image for build in builds if build.image), None)
        lock = structs.replace(
            lock,
            toolkit=_toolkit(candidate._replace(compat=compat), wheels),
            base=image if old.has_vendors_base else old.base or image,
            cuda_from_base=candidate.needs_base,
            cuda_compat=compat,
            vendor_variant=next((b.variant for b in builds if b.index == "vendor"), None),
        )
    if candidate is not own or cudnn_of(lock.wheels) != cudnn_of(old.wheels):
        stack = structs.replace(stack, cudnn=cudnn_of(lock.wheels) or stack.cudnn)
    if candidate is not own or python != old.stack.python:
        lock = structs.replace(lock, notes=tuple(candidate.python_warnings(python)))
    was, now = variables_of(own.parts, old.requested), variables_of(candidate.parts, lock.requested)
    variables = {k: v for k, v in old.variables.items() if k in now or k not in was}
    variables |= {k: v for k, v in now.items() if was.get(k) != v}
    return structs.replace(lock, stack=stack, variables=variables, conda=_python(candidate, wheels))


def _compat(candidate: Candidate, lock: Lock) -> str | None:
    """The lock's forward-compatibility driver stays for as long as it covers the CUDA."""
    held = lock.cuda_compat
    covers = held and version(candidate.cuda or "0") <= version(held)
    return held if covers else candidate.compat


def _python(candidate: Candidate, wheels: Rewheel) -> tuple[CondaPackage, ...]:
    def extras(stack: Candidate) -> set[object]:
        builds = [build for _, build in stack.parts]
        return {any(b.links_driver for b in builds), *(spec for b in builds for spec in b.conda)}

    lock, python = wheels.lock, wheels.changes.python
    if not python and extras(candidate) == extras(wheels.own):
        return lock.conda
    try:
        release = python or python_of(lock)
        return conda_packages.python_packages(
            candidate, release, wheels.solver.sources, glibc_for(lock)
        )
    except BadInputError as error:
        raise ConflictError(error.message, error.hint) from error


def _toolkit(candidate: Candidate, wheels: Rewheel) -> tuple[CondaPackage, ...]:
    def from_conda(stack: Candidate) -> object:
        cudnn = stack.supply.adds_cudnn and (stack.cudnn or "").split(".")[:3]
        nccl = links_nccl(stack.parts)
        return stack.supply.origin == "conda" and (stack.cuda, cudnn, nccl)

    lock, own = wheels.lock, wheels.own
    same = from_conda(candidate) == from_conda(own) and candidate.cuda == own.cuda
    if same and candidate.compat == own.compat:
        return lock.toolkit
    try:
        found = conda_packages.toolkit_packages(candidate, wheels.solver.sources, glibc_for(lock))
    except BadInputError as error:
        raise ConflictError(error.message, error.hint) from error
    held = {p.name: p for p in lock.toolkit if p.name == "cuda-compat-impl"}
    return tuple(held.get(p.name, p) if candidate.compat == own.compat else p for p in found)
