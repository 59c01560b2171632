"""Request and target in, stack out."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from envbuild.compatibility import broken_rules
from envbuild.compatibility.alternatives import alternatives
from envbuild.compatibility.candidates import Candidate, candidates
from envbuild.compatibility.cuda_providers import lacks_nccl
from envbuild.compatibility.overrides import override_notes
from envbuild.compatibility.requested_frameworks import (
    Want,
    replaced_extra_notes,
    unsupported,
    wants_of,
)
from envbuild.compatibility.supported_targets import Reach, reach_of
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.tables import GLOBAL, until_reload
from envbuild.matrix.versions import series
from envbuild.model.request import Request
from envbuild.model.stack import Stack
from envbuild.model.target import Machine, Target
from envbuild.util.errors import EnvbuildError


class Resolution(Struct, frozen=True):
    """The best stack, or why there is none and what would work instead."""

    compatible: bool
    stack: Stack | None
    problems: tuple[Problem, ...]
    warnings: tuple[str, ...]
    alternatives: tuple[Stack, ...]
    target: Target
    serves: Reach | None = None
    needs_base: bool = False
    """No source offers the stack's CUDA or its framework, so only the user's own base can."""
    with_cuda_compat: Stack | None = None
    """In a refusal, the stack that ``--cuda-compat`` would allow."""


class IncompatibleError(EnvbuildError):
    """No stack fits. ``resolution`` has the reasons and the alternatives."""

    def __init__(self, resolution: Resolution) -> None:
        super().__init__(" ".join(problem.message for problem in resolution.problems))
        self.resolution = resolution


def ranked(request: Request, target: Target, *, vendor: bool = True) -> Iterator[Candidate]:
    """Every stack that fits, best first."""
    return candidates(wants_of(request), request, target.machines, vendor=vendor)


def resolve(request: Request, target: Target, *, vendor: bool = True) -> Resolution:
    """Choose a stack from the matrix alone.

    ``vendor=False`` leaves out the builds that only their vendor's own index offers.
    """
    wants = wants_of(request)
    if not wants and (names := unsupported(request)):
        return Resolution(False, None, (_unknown(names),), (), (), target)
    best = next(candidates(wants, request, target.machines, vendor=vendor), None)
    if best is None:
        found = broken_rules.problems(wants, request, target.machines, vendor=vendor)
        return refused(found, request, target, vendor=vendor)
    warnings = [*best.verdict.warnings, *best.python_warnings(best.pythons[0]), *caveats(request)]
    warnings += [
        f"{part.framework.name} {part.build.version} was built for CUDA {part.build.cuda[0]}, and "
        f"runs on {best.cuda} by minor-version compatibility."
        for part in best.parts
        if best.cuda and part.tolerates(best.cuda)
    ]
    if not best.parts and request.requirements:
        warnings.append(
            "No framework was named, so nothing is fitted to a GPU. If a package depends on one, "
            "`make` fits it; name it to see that stack here."
        )
    if not best.parts and (request.cuda or request.cudnn):
        warnings.append("--cuda and --cudnn choose a framework's build, and none was asked for.")
    if best.needs_base and not request.base:
        warnings.append(_unoffered(best))
    serves = reach_of(best.parts, best.cuda, best.cudnn)
    return Resolution(True, best.stack(), (), tuple(warnings), (), target, serves, best.needs_base)


class Fitting:
    """Whether a request can be built for one set of machines after another, with no alternatives.

    A stack can be built if it fits, and the sources or the user's base have its CUDA.
    """

    def __init__(self, request: Request, *, vendor: bool) -> None:
        self._wants, self._pins, self._vendor = tuple(wants_of(request)), request.pins, vendor
        self._unknown = [] if self._wants else unsupported(request)

    def best(self, machines: Sequence[Machine]) -> Candidate | None:
        if self._unknown:
            return None
        best = _first(self._wants, self._pins, (*machines,), self._vendor)
        return None if best and best.needs_base and not self._pins.base else best

    def problems(self, machines: Sequence[Machine]) -> list[Problem]:
        """Why :meth:`best` has none."""
        if self._unknown:
            return [_unknown(self._unknown)]
        return list(_problems(self._wants, self._pins, (*machines,), self._vendor))


@until_reload
def _first(
    wants: tuple[Want, ...], pins: Request, machines: tuple[Machine, ...], vendor: bool
) -> Candidate | None:
    return next(candidates(wants, pins, machines, vendor=vendor), None)


@until_reload
def _problems(
    wants: tuple[Want, ...], pins: Request, machines: tuple[Machine, ...], vendor: bool
) -> list[Problem]:
    if best := _first(wants, pins, machines, vendor):
        return [Problem(Cause.NO_SUCH_BUILD, _unoffered(best))]
    return broken_rules.problems(wants, pins, machines, vendor=vendor)


def require_buildable(request: Request, target: Target, *, vendor: bool) -> None:
    """Raise unless a stack fits, and can be built from the sources or on the user's base."""
    resolution = resolve(request, target, vendor=vendor)
    if resolution.needs_base and not request.base:
        problems = Fitting(request, vendor=vendor).problems(target.machines)
        resolution = refused(problems, request, target, vendor=vendor)
    if not resolution.compatible:
        raise IncompatibleError(resolution)


def _unknown(names: Sequence[str]) -> Problem:
    return Problem(
        Cause.NO_SUCH_BUILD,
        f"envbuild does not know the GPU builds of {' or '.join(names)}. "
        f"It knows {', '.join(GLOBAL.frameworks)}.",
    )


def _unoffered(best: Candidate) -> str:
    subject = " with ".join(f"{framework.name} {build.version}" for framework, build in best.parts)
    lacking = f"CUDA {best.cuda}" + (f" with cuDNN {best.cudnn}" if best.supply.adds_cudnn else "")
    lacking += " and NCCL" if best.cuda and lacks_nccl(best.parts, best.cuda) else ""
    what = f"{lacking}, which {subject} needs" if best.parts[0].build.package else subject
    return f"No source offers {what}. Building it takes --base IMAGE, with your own copy inside."


def caveats(request: Request) -> list[str]:
    """What a request asks for that no stack holds to."""
    found = [
        f"{name} goes in as a plain package: it is not fitted to the GPU, nor tested on it."
        for name in unsupported(request)
    ]
    found += override_notes(request)
    found += replaced_extra_notes(request)
    return found + [
        f"{label} is pinned by series, so {pin} means any release of {series(pin)}."
        for label, pin in (("Python", request.python), ("CUDA", request.cuda))
        if pin and pin != series(pin)
    ]


def refused(found: list[Problem], request: Request, target: Target, *, vendor: bool) -> Resolution:
    """A refusal for these reasons, with the stacks nearest to the request that do fit."""
    wants = wants_of(request)
    others = tuple(c.stack() for c in alternatives(wants, request, target.machines, vendor=vendor))
    forward = structs.replace(request, cuda_compat=True)
    helped = next(candidates(wants, forward, target.machines, vendor=vendor), None)
    compat = helped.stack() if helped and helped.compat and not helped.needs_base else None
    return Resolution(False, None, tuple(found), (), others, target, with_cuda_compat=compat)
