"""Choose the stack for a changed lock, as near to the lock's current stack as possible."""

from collections.abc import Collection, Iterable, Iterator
from itertools import product
from typing import NamedTuple

from msgspec import structs

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.cuda_providers import CudaProvider, choose_cuda_provider
from envbuild.compatibility.requested_frameworks import (
    RequestedFramework,
    find_requested_frameworks,
)
from envbuild.compatibility.resolver import list_candidates, require_buildable
from envbuild.locking.solvers.interface import ConflictError
from envbuild.locking.update.requested_changes import RequestedChanges, is_upgrade
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import (
    format_version_range,
    is_in_range,
    parse_version,
    version_series,
)
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.model.stack import StackPart, find_stack_parts
from envbuild.model.target import Target


class _VersionMove(NamedTuple):
    """A sort key for the direction and size of a version change. A smaller value is better."""

    is_wrong_direction: bool
    releases_passed: int


class StackUpdate:
    """Finds stacks that fit the target and the changes, most similar to the lock's stack first."""

    def __init__(
        self,
        lock: Lock,
        changes: RequestedChanges,
        target: Target,
        matrix: Matrix,
        *,
        vendor_allowed: bool,
    ) -> None:
        self.current = _candidate_from_lock(lock, matrix)
        self.python = version_series(changes.python or lock.stack.python)
        """The Python series of the changed lock."""
        self._lock = lock
        self._changes = changes
        self._target = target
        self._matrix = matrix
        self._vendor_allowed = vendor_allowed
        self._framework_requirements = tuple(str(item) for item in changes.frameworks)
        self._requested_frameworks = find_requested_frameworks(
            Request(self._framework_requirements), matrix
        )
        changed = {requested.framework.name for requested in self._requested_frameworks}
        self._unchanged_frameworks = [name for name in lock.stack.frameworks if name not in changed]

    def nearest_stack(self) -> Candidate:
        """Return the stack that satisfies the changes and differs least from the lock's stack.

        If the lock's stack can stay, the result is the object ``self.current``.
        """
        changes = self._changes
        frameworks_stay = all(self._is_satisfied(each) for each in self._requested_frameworks)
        if frameworks_stay and not changes.cuda and not changes.cudnn:
            builds = [build for _, build in self.current.parts]
            if not changes.python or all(
                is_in_range(self.python, build.python) for build in builds
            ):
                return self.current
        elif not self._requested_frameworks and not self._lock.stack.frameworks:
            raise ConflictError("The lock has no framework, so it has no CUDA or cuDNN to change.")

        request = self._make_request(unpinned=())
        candidates = self._find_candidates(request)
        if not candidates and changes.python:
            # The locked framework releases may have no wheels for the new Python.
            candidates = self._find_candidates(self._make_request(self._unchanged_frameworks))
        if candidates:
            return candidates[0]

        require_buildable(request, self._target, vendor=self._vendor_allowed, matrix=self._matrix)
        # A stack fits the target, so the Python is the only problem.
        best = next(
            list_candidates(request, self._target, vendor=self._vendor_allowed, matrix=self._matrix)
        )
        releases = " with ".join(
            f"{part.framework.name} {part.build.version}" for part in best.parts
        )
        pythons = format_version_range(best.pythons)
        raise ConflictError(
            f"{releases} has no wheel for Python {self.python}, only for {pythons}.",
            f"Change the Python too, with python=={best.pythons[0]}.",
        )

    def other_releases(self, frameworks: Collection[str], tried: Candidate) -> Iterator[Candidate]:
        """Yield a stack for each other release of these frameworks, skipping those in ``tried``."""
        if not frameworks:
            return
        seen = [tried.stack().frameworks]
        for candidate in self._find_candidates(self._make_request(unpinned=frameworks)):
            releases = candidate.stack().frameworks
            if releases not in seen:
                seen.append(releases)
                yield candidate

    def _is_satisfied(self, requested: RequestedFramework) -> bool:
        """Return whether the lock's build of a framework meets the user's requirements on it."""
        locked_versions = {
            entry.name: parse_version(entry.version) for entry in self._lock.distributions
        }
        if all(
            item.name in locked_versions
            and item.specifier.contains(locked_versions[item.name], prereleases=True)
            and not item.extras
            for item in requested.requirements
        ):
            return True
        return any(
            requested.allowed_pythons(build, build.python)
            for framework, build in self.current.parts
            if framework is requested.framework
        )

    def _make_request(self, unpinned: Collection[str]) -> Request:
        """Return a request for the lock's frameworks, with the user's changes applied.

        Each framework is pinned to its locked release, unless the user changes it or it is in
        ``unpinned``.
        """
        lock = self._lock
        requirements = []
        for name, release in lock.stack.frameworks.items():
            is_pinned = name in self._unchanged_frameworks and name not in unpinned
            requirements.append(f"{name}=={release}" if is_pinned else name)
        return Request.parse(
            [*requirements, *self._framework_requirements],
            cuda=self._changes.cuda,
            cudnn=self._changes.cudnn,
            base=None if lock.uses_vendor_base(self._matrix) else lock.base,
            cuda_compat=lock.cuda_compat is not None,
        )

    def _find_candidates(self, request: Request) -> list[Candidate]:
        """Return the stacks for a request on the new Python, most similar to the lock's first."""
        stack = self._lock.stack
        # Some stacks are offered only on request: those with an older cuDNN, or with a CUDA series
        # that the build merely tolerates. So ask both with and without the lock's versions.
        cuda_pins = dict.fromkeys([request.cuda or stack.cuda, request.cuda])
        cudnn_pins = dict.fromkeys([request.cudnn or stack.cudnn, request.cudnn])
        candidates: list[Candidate] = []
        for cuda, cudnn in product(cuda_pins, cudnn_pins):
            pinned = structs.replace(request, python=self.python, cuda=cuda, cudnn=cudnn)
            candidates += list_candidates(
                pinned, self._target, vendor=self._vendor_allowed, matrix=self._matrix
            )
        if not request.base:
            candidates = [candidate for candidate in candidates if not candidate.needs_base]
        prefer_newer = is_upgrade(self._changes, self._lock, self._matrix)
        return sorted(candidates, key=lambda candidate: self._distance(candidate, prefer_newer))

    def _distance(self, candidate: Candidate, prefer_newer: bool) -> tuple[object, ...]:
        """Return a sort key for how much a stack differs from the current one."""
        stack, current = self._lock.stack, self.current
        framework_moves = []
        for framework, build in candidate.parts:
            known_releases = [each.version for each in framework.builds]
            locked_release = stack.frameworks.get(framework.name)
            framework_moves.append(
                _measure_move(locked_release, build.version, known_releases, prefer_newer)
            )

        # If the lock has no CUDA, the order of the candidates decides.
        cuda_distance: tuple[object, ...] = ()
        if stack.cuda:
            cuda = candidate.cuda or "0"
            move = _measure_move(stack.cuda, cuda, self._matrix.toolkits, prefer_newer)
            changes_major = parse_version(stack.cuda).major != parse_version(cuda).major
            cuda_distance = (changes_major, move.releases_passed, move.is_wrong_direction)

        current_distributions = {build.package for _, build in current.parts}
        return (
            candidate.needs_base and not current.needs_base,
            framework_moves,
            cuda_distance,
            candidate.from_vendor != current.from_vendor,
            sum(build.package not in current_distributions for _, build in candidate.parts),
        )


def _candidate_from_lock(lock: Lock, matrix: Matrix) -> Candidate:
    """Convert a lock's stack to a ``Candidate``, without checking it against any target.

    A framework is left out if the compatibility matrix does not have its release.
    """
    stack = lock.stack
    locked_versions = {entry.name: entry.version for entry in lock.distributions}
    parts_by_framework: dict[str, StackPart] = {}
    for framework, build in find_stack_parts(stack, matrix):
        locked_version = locked_versions.get(build.package)
        if locked_version == f"{build.version}+{build.variant}":
            # PyTorch's index also has the default index's build, under a local version.
            vendor_build = structs.replace(build, index="vendor")
            parts_by_framework[framework.name] = StackPart(framework, vendor_build)
        elif not build.package or (locked_version == build.version and build.index == "default"):
            parts_by_framework.setdefault(framework.name, StackPart(framework, build))
    parts = tuple(parts_by_framework.values())
    libraries = CudaProvider()
    if parts and stack.cuda:
        libraries = choose_cuda_provider(parts, stack.cuda, Request(), (), matrix) or libraries
    libraries = libraries._replace(cudnn=stack.cudnn or libraries.cudnn)
    return Candidate(parts, (stack.python,), stack.cuda, libraries, compat=lock.cuda_compat)


def _measure_move(
    old: str | None, new: str, known_releases: Iterable[str], prefer_newer: bool
) -> _VersionMove:
    """Return a sort key for changing a version from ``old`` to ``new``. A smaller key is better.

    A change in the direction that ``prefer_newer`` asks for is best. After that, a change is better
    if it passes fewer of ``known_releases``. If ``old`` is None, count from the newest known
    release.
    """
    releases = {parse_version(release) for release in known_releases}
    if old is None:
        return _VersionMove(False, sum(release > parse_version(new) for release in releases))
    low, high = sorted([parse_version(old), parse_version(new)])
    is_newer = parse_version(new) > parse_version(old)
    is_wrong_direction = low != high and is_newer != prefer_newer
    return _VersionMove(is_wrong_direction, sum(low < release <= high for release in releases))
