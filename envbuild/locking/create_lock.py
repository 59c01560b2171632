"""Locking a request."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.other_hardware import refuse_other_hardware_packages
from envbuild.compatibility.overrides import overridden
from envbuild.compatibility.requested_frameworks import wants_of
from envbuild.indexes.settings import Sources
from envbuild.locking import conda_packages
from envbuild.locking.dependency_overrides import gently, unused
from envbuild.locking.forced_changes import compiled_releases, forced_changes
from envbuild.locking.framework_aliases import choose_with_aliases
from envbuild.locking.lock_entries import cudnn_of, entry, layer_of
from envbuild.locking.sdists.build_recipes import Wishes, fitted, source_entry, unused_wishes
from envbuild.locking.sdists.direct_sources import expand
from envbuild.locking.sdists.source_dependencies import check_source_constraints
from envbuild.locking.solvers.solver import Solver
from envbuild.locking.stack_choice import Choice, choose
from envbuild.matrix.tables import GLOBAL
from envbuild.model.lock import Lock, Wheel, parse_lock
from envbuild.model.request import Request
from envbuild.model.stack import Part
from envbuild.model.target import Target
from envbuild.util.errors import BadInputError
from envbuild.util.progress import SILENT, Progress

BASE_GLIBC = "2.36"
# Ubuntu 20.04's, the oldest system under the images that frameworks come in.
_VENDORS_GLIBC = "2.31"
# What today's wheels ask for, and nearly every base has.
COMMON_GLIBC = "2.28"


def lock(
    request: Request,
    target: Target,
    sources: Sources | None = None,
    *,
    glibc: str = BASE_GLIBC,
    progress: Progress = SILENT,
) -> Lock:
    """Choose the best stack that the request's packages allow, and pin every file of it."""
    sources = sources or Sources.discover()
    progress.step("Locking packages")
    builds = (build for want in wants_of(request) for build in want.framework.builds)
    if not request.base and any(build.image for build in builds):
        glibc = _VENDORS_GLIBC
    solver = Solver(sources, glibc, request.as_of)
    given = request
    request, remarks = expand(overridden(request), solver, progress)
    named = request = _with_sources_pythons(overridden(request), solver)
    unnamed: list[str] = []

    def with_overrides(request: Request) -> Choice:
        return gently(request, lambda asked: choose(asked, target, solver, unnamed))

    def chosen(request: Request) -> Choice:
        return choose_with_aliases(request, solver, with_overrides)

    choice = chosen(request)
    shared = _needed_by_frameworks(choice, solver)
    # A framework that comes in as a dependency must fit the target like one that was named.
    while brought := _unplanned_frameworks(choice, shared):
        unnamed += brought
        wanted = (*request.requirements, *brought)
        request = overridden(structs.replace(request, requirements=wanted))
        choice = chosen(request)
        shared = _needed_by_frameworks(choice, solver)
    check_source_constraints(given, request, choice.wheels)
    refuse_other_hardware_packages(choice.wheels)
    candidate = choice.candidate
    with ThreadPoolExecutor(1) as pool:
        python = pool.submit(
            conda_packages.python_packages, candidate, choice.python, sources, glibc
        )
        toolkit = pool.submit(conda_packages.toolkit_packages, candidate, sources, glibc)
        files = _files(choice, shared, named, solver)
    check_hashes(files, request)
    stack = candidate.stack(choice.python)
    stack = structs.replace(stack, cudnn=cudnn_of(files) or stack.cudnn)
    requested = tuple(sorted(set(choice.inputs.named) & set(choice.wheels)))
    result = Lock(
        schema=1,
        platform="linux/amd64",
        stack=stack,
        requested=requested,
        conda=python.result(),
        wheels=tuple(file for file in files if not file.is_source),
        sdists=tuple(file for file in files if file.is_source),
        toolkit=toolkit.result(),
        apt=request.apt,
        base=request.base or next((b.image for _, b in candidate.parts if b.image), None),
        variables=variables_of(candidate.parts, requested),
        vendor_variant=choice.inputs.framework.variant,
        cuda_from_base=candidate.needs_base,
        cuda_compat=candidate.compat,
        notes=(
            *choice.notes,
            *compiled_releases(choice, solver),
            *forced_changes(choice, request, target, vendor=sources.vendor_allowed),
            *candidate.python_warnings(choice.python),
            *unused(request, choice.wheels, choice.python),
            *remarks,
        ),
        devel=request.devel,
    )
    result = fitted(result, target, solver, glibc)
    result = structs.replace(
        result, notes=(*result.notes, *unused_wishes(result, Wishes.of(named)))
    )
    # An index's answers get the same checks as a stranger's lock.
    return parse_lock(msgspec.json.encode(result), "What the index offers")


def glibc_for(lock: Lock) -> str:
    """The glibc to choose more files for. A lock does not say which its user's own base has."""
    if lock.base is None:
        return BASE_GLIBC
    return _VENDORS_GLIBC if lock.has_vendors_base else COMMON_GLIBC


def variables_of(parts: Sequence[Part], requested: Sequence[str]) -> dict[str, str]:
    """Where two frameworks want the same variable, the one named first has it."""
    found: dict[str, str] = {}
    for framework, build in reversed(parts):
        found |= build.variables
        for name in requested:
            found |= framework.variables_with.get(name, {})
    return dict(sorted(found.items()))


def _with_sources_pythons(request: Request, solver: Solver) -> Request:
    """Add the ``requires-python`` of each folder, archive and repository that the request names.

    uv ignores a dependency's upper bound. ``--python`` replaces what a file says.
    """
    if "." in (request.python or ""):
        return request
    ranges = [request.requires_python]
    for item in map(Requirement, request.requirements):
        if item.url and not item.marker and (source := solver.source_of(item.url)):
            ranges.append(source.description.python)
    return structs.replace(request, requires_python=",".join(filter(None, ranges)) or None)


def _unplanned_frameworks(choice: Choice, shared: set[str]) -> list[str]:
    """Those that the user's packages bring. TensorFlow 2.12 itself brings a JAX for the CPU."""
    planned = {part.framework.name for part in choice.candidate.parts}
    return [
        name
        for framework in GLOBAL.frameworks.values()
        if framework.name not in planned
        for name in sorted(framework.packages & set(choice.wheels) - shared)
    ]


def _files(choice: Choice, shared: set[str], request: Request, solver: Solver) -> tuple[Wheel, ...]:
    direct = {item.name: item.url for item in map(Requirement, request.requirements) if item.url}
    wheels = {n for n, f in choice.wheels.items() if not (f.is_source or solver.source_of(f.url))}

    def locked(name: str) -> Wheel:
        found = choice.wheels[name]
        if source := solver.source_of(found.url):
            return source_entry(name, source, Wishes.of(request), wheels)
        layer = layer_of(name, found, shared, choice.python)
        return entry(name, found, layer, direct.get(name), solver.index.web)

    with ThreadPoolExecutor(8) as pool:
        return tuple(pool.map(locked, sorted(choice.wheels)))


def _needed_by_frameworks(choice: Choice, solver: Solver) -> set[str]:
    """The packages that would be there without the user's own."""
    if not choice.inputs.packages:
        return set(choice.wheels)
    direct = [text for text in choice.inputs.packages if Requirement(text).url]
    skip = {Requirement(text).name for text in direct}
    pins = [f"{name}==={w.version}" for name, w in choice.wheels.items() if name not in skip]
    return set(solver.solve(choice.inputs.framework._replace(constraints=pins + direct)))


def check_hashes(wheels: tuple[Wheel, ...], request: Request) -> None:
    hashed = {name for name, _ in request.hashes}
    for wheel in wheels:
        if wheel.name in hashed and (wheel.name, wheel.sha256) not in request.hashes:
            raise BadInputError(
                f"{wheel.file} has sha256 {wheel.sha256}, which is not among the hashes that the "
                f"requirements give for {wheel.name}.",
                "If they were made for another Python, name it with --python.",
            )
