"""The stacks that a changed lock may have, the nearest to its own first."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.cuda_providers import Supply, supply
from envbuild.compatibility.requested_frameworks import Want, wants_of
from envbuild.compatibility.resolver import ranked, require_buildable
from envbuild.locking.solvers.query import ConflictError
from envbuild.locking.update.requested_changes import Changes, goes_up
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import series, span, version, within
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.model.stack import Part, parts_of
from envbuild.model.target import Target


def candidate_of(lock: Lock) -> Candidate:
    """The lock's own stack, unjudged. A release that the matrix lacks has no part in it."""
    stack, had = lock.stack, {wheel.name: wheel.version for wheel in lock.distributions}
    parts: dict[str, Part] = {}
    for part in parts_of(stack):
        framework, build = part
        # The vendor's index has the default index's build too, under a local version.
        if had.get(build.package) == f"{build.version}+{build.variant}":
            parts[framework.name] = Part(framework, structs.replace(build, index="vendor"))
        elif not build.package or (had.get(build.package), build.index) == (
            build.version,
            "default",
        ):
            parts.setdefault(framework.name, part)
    found = (*parts.values(),)
    libraries = supply(found, stack.cuda, Request(), ()) if found and stack.cuda else None
    libraries = libraries or Supply()
    libraries = libraries._replace(cudnn=stack.cudnn or libraries.cudnn)
    return Candidate(found, (stack.python,), stack.cuda, libraries, compat=lock.cuda_compat)


class Restack:
    def __init__(self, lock: Lock, changes: Changes, target: Target, *, vendor: bool) -> None:
        self._lock, self._changes, self._target, self._vendor = lock, changes, target, vendor
        self.own = candidate_of(lock)
        self.python = series(changes.python or lock.stack.python)
        self._asked = Request(tuple(map(str, changes.frameworks)))
        self._wants = wants_of(self._asked)

    def best(self) -> Candidate:
        """The lock's own stack if the changes allow it, and else the nearest that fits."""
        changes, own = self._changes, self.own
        if not (changes.cuda or changes.cudnn) and all(map(self._has, self._wants)):
            if all(within(self.python, b.python) for _, b in own.parts) or not changes.python:
                return own
        elif not (self._wants or self._lock.stack.frameworks):
            raise ConflictError("The lock has no framework, so it has no CUDA or cuDNN to change.")
        for free in ((), self._unnamed()) if changes.python else ((),):
            if found := self._ordered(self._request(free)):
                return found[0]
        request = self._request(())
        require_buildable(request, self._target, vendor=self._vendor)
        fitting = next(ranked(request, self._target, vendor=self._vendor))
        named = " with ".join(f"{f.name} {build.version}" for f, build in fitting.parts)
        raise ConflictError(
            f"{named} has no wheel for Python {self.python}, only for {span(fitting.pythons)}.",
            f"Change the Python too, with python=={fitting.pythons[0]}.",
        )

    def others(self, names: Sequence[str], tried: Candidate) -> Iterator[Candidate]:
        """One stack for each other release of these frameworks, for when a package needs that."""
        seen = {_releases(tried)}
        for candidate in self._ordered(self._request(names)) if names else ():
            if _releases(candidate) not in seen:
                seen.add(_releases(candidate))
                yield candidate

    def _has(self, want: Want) -> bool:
        """Whether the lock's build of a framework is one that the user's words allow."""
        lock = self._lock
        had = {wheel.name: version(wheel.version) for wheel in lock.distributions}
        if all(
            item.name in had and item.specifier.contains(had[item.name], True) and not item.extras
            for item in want.requirements
        ):
            return True
        builds = (build for framework, build in self.own.parts if framework is want.framework)
        return any(want.pythons_for(build, build.python) for build in builds)

    def _unnamed(self) -> list[str]:
        named = {want.framework.name for want in self._wants}
        return [name for name in self._lock.stack.frameworks if name not in named]

    def _request(self, free: Sequence[str]) -> Request:
        """The frameworks in the lock's order, each at its release unless it is named or free."""
        pinned = set(self._unnamed()) - set(free)
        had = self._lock.stack.frameworks.items()
        texts = [f"{name}=={release}" if name in pinned else name for name, release in had]
        return Request.parse(
            [*texts, *self._asked.requirements],
            cuda=self._changes.cuda,
            cudnn=self._changes.cudnn,
            base=None if self._lock.has_vendors_base else self._lock.base,
            cuda_compat=self._lock.cuda_compat is not None,
        )

    def _ordered(self, request: Request) -> list[Candidate]:
        stack = self._lock.stack
        # A series that a build only tolerates, and an older cuDNN, are offered only when asked for.
        requests = dict.fromkeys(
            structs.replace(request, python=self.python, cuda=cuda, cudnn=cudnn)
            for cuda in (request.cuda or stack.cuda, request.cuda)
            for cudnn in (request.cudnn or stack.cudnn, request.cudnn)
        )
        found = (c for each in requests for c in ranked(each, self._target, vendor=self._vendor))
        upward = goes_up(self._changes, self._lock)
        usable = (c for c in found if request.base or not c.needs_base)
        return sorted(usable, key=lambda candidate: self._distance(candidate, upward))

    def _distance(self, candidate: Candidate, upward: bool) -> tuple[object, ...]:
        stack, own = self._lock.stack, self.own
        releases = [
            _steps(stack.frameworks.get(f.name), b.version, [r.version for r in f.builds], upward)
            for f, b in candidate.parts
        ]
        before, after = version(stack.cuda or "0"), version(candidate.cuda or "0")
        cuda = _steps(stack.cuda, candidate.cuda or "0", list(GLOBAL.toolkits), upward)
        packages = {build.package for _, build in own.parts}
        return (
            candidate.needs_base and not own.needs_base,
            releases,
            # With no CUDA to be near to, the resolver's own order stands.
            (before.major != after.major, cuda[::-1]) if stack.cuda else (),
            candidate.from_vendor != own.from_vendor,
            sum(build.package not in packages for _, build in candidate.parts),
        )


def _steps(before: str | None, after: str, known: Sequence[str], upward: bool) -> tuple[bool, int]:
    """Whether a move goes against the changes, and how many known releases it passes."""
    if before is None:
        return False, len({release for release in known if version(release) > version(after)})
    low, high = sorted([version(before), version(after)])
    against = low != high and (version(after) == high) != upward
    return against, len({release for release in known if low < version(release) <= high})


def _releases(candidate: Candidate) -> tuple[str, ...]:
    return tuple(build.version for _, build in candidate.parts)
