"""Keep an earlier lock's stack and versions, where they still hold, when locking again."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from msgspec import structs

from envbuild.compatibility.overrides import Overrides
from envbuild.compatibility.requested_frameworks import find_requested_frameworks
from envbuild.compatibility.resolver import IncompatibleError, StackFinder
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.stack_search.choose_stack import choose_stack
from envbuild.locking.stack_search.search_state import StackChoice
from envbuild.matrix.tables import Matrix, load_shipped_matrix
from envbuild.matrix.versions import is_in_series, parse_version
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.util.errors import BadInputError


def list_preferred_versions(previous: Lock | None) -> list[tuple[str, str]]:
    """Return the name and version of each Python package of a lock, for a solver to try first.

    The packages that go with a framework's release are left out. The stack search asks the solver
    for the newest release that the other packages allow, and a preference would hide that.
    """
    if previous is None:
        return []
    return [
        (entry.name, entry.version)
        for entry in previous.distributions
        if not goes_with_framework(entry.name, load_shipped_matrix())
    ]


def choose_nearest_stack(
    request: Request,
    target: Target,
    resolver: DependencyResolver,
    indirect_frameworks: Collection[str],
    previous: Lock | None,
) -> StackChoice:
    """Choose a stack as ``choose_stack`` does, but keep as much of the previous one as possible."""
    matrix = resolver.matrix
    attempts = _list_narrowed_requests(request, previous, matrix) if previous else ()
    for narrowed in dict.fromkeys(attempts):
        with suppress(BadInputError, IncompatibleError):
            finder = StackFinder(narrowed, vendor=resolver.sources.vendor_allowed, matrix=matrix)
            if narrowed != request and finder.find_best(target.machines):
                return choose_stack(narrowed, target, resolver, indirect_frameworks)
    return choose_stack(request, target, resolver, indirect_frameworks)


def _list_narrowed_requests(request: Request, previous: Lock, matrix: Matrix) -> Iterator[Request]:
    """Yield the request, limited to parts of the previous stack. The first keeps the most."""
    stack = previous.stack
    python = request.python
    if not python or is_in_series(stack.python, python):
        python = stack.python

    releases = []
    cuda = None
    for requested in find_requested_frameworks(request, matrix):
        name = requested.framework.name
        if name in stack.frameworks:
            releases.append(f"{name}=={stack.frameworks[name]}")
            cuda = stack.cuda
    if not cuda or (request.cuda and not is_in_series(cuda, request.cuda)):
        cuda = request.cuda
    same_releases = structs.replace(request, constraints=(*request.constraints, *releases))

    # These are the packages that have no preference. The solver for Python 2.7 takes none at all.
    pins = [
        f"{entry.name}=={parse_version(entry.version).public}"
        for entry in previous.distributions
        if not entry.url and not entry.is_local_copy
        if python == "2.7" or goes_with_framework(entry.name, matrix)
    ]
    constraints = (*same_releases.constraints, *pins)
    yield structs.replace(request, python=python, cuda=cuda, constraints=constraints)
    yield structs.replace(same_releases, python=python, cuda=cuda)
    yield structs.replace(same_releases, python=python)
    yield structs.replace(request, python=python)
    yield same_releases


def goes_with_framework(name: str, matrix: Matrix) -> bool:
    """Return whether a package is a framework, or must match one, as torchvision and cuDNN do."""
    return Overrides(Request(overrides=tuple(matrix.frameworks)), matrix).affects_package(name)
