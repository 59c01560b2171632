"""When nothing fits: the rule that is broken."""

from collections.abc import Iterator, Sequence

from msgspec import structs
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuild.compatibility.alternatives import by_nearness, earliest, offered, version_named
from envbuild.compatibility.candidates import Candidate, candidates
from envbuild.compatibility.requested_frameworks import Want
from envbuild.compatibility.rules import combined, judge, judge_driver, judge_machine
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.schema import Build, Framework
from envbuild.matrix.tables import REFRESHED, recent, until_reload
from envbuild.matrix.versions import floors, series, span, version
from envbuild.model.request import Request
from envbuild.model.target import Machine

_PINS = (("cudnn", "cuDNN"), ("python", "Python"), ("cuda", "CUDA"))
_VENDOR_ONLY = (
    "only on its vendor's index, which --mirrors-only leaves out "
    "unless --torch-index names a mirror of it"
)


def problems(
    wants: Sequence[Want], request: Request, machines: Sequence[Machine], *, vendor: bool
) -> list[Problem]:
    """Why the request has no candidate."""
    if found := combined(judge_machine(machine) for machine in machines).problems:
        return list(found)
    *first, last = _problems(wants, request, machines, vendor)
    if request.as_of and (later := earliest(wants, request, machines, vendor=vendor)):
        message = (
            f"{last.message} The earliest stack that fits is {later.stack()}, of {later.released}."
        )
        last = Problem(last.cause, message)
    return [*first, last]


def _problems(
    wants: Sequence[Want], request: Request, machines: Sequence[Machine], vendor: bool
) -> list[Problem]:
    pins = request.pins
    if len(wants) > 1:
        alone = [_all((want,), pins, (*machines,), vendor) for want in wants]
        if all(alone):
            return [Problem(Cause.NO_SUCH_BUILD, _clash(wants, alone, bool(machines)))]
        return _problems([wants[alone.index(())]], request, machines, vendor)
    elsewhere = None if vendor else next(candidates(wants, request, machines, vendor=True), None)
    existing = list(_all((*wants,), pins, (), vendor))
    if not existing and elsewhere:
        return [Problem(Cause.NO_SUCH_BUILD, f"{_label(elsewhere)} is {_VENDOR_ONLY}.")]
    existing = existing or list(_all((*wants,), pins, (), True))
    if not existing:
        return [Problem(Cause.NO_SUCH_BUILD, _no_such_build((*wants,), pins))]
    # The stack that comes closest shows what is really in the way.
    if _behind(existing[0], machines):
        existing.sort(key=lambda candidate: version(candidate.cuda or "0"))
    *first, last = min((_broken(candidate, machines) for candidate in existing), key=_distance)
    more = ""
    if elsewhere:
        more = f" {_label(elsewhere)} fits, but is {_VENDOR_ONLY}."
    elif len(machines) > 1 and all(
        any(candidates(wants, request, [one], vendor=vendor)) for one in machines
    ):
        more = " No one build serves all these targets, so make an image for each."
    return [*first, Problem(last.cause, last.message + more)]


def _clash(wants: Sequence[Want], alone: Sequence[Sequence[Candidate]], targeted: bool) -> str:
    """Frameworks that each have a stack, and none in common: the part that they disagree on."""
    start = f"No builds of {' with '.join(map(str, wants))}{' for this target' * targeted} share"
    needs = {
        "CUDA": [{c.cuda for c in each if c.cuda} for each in alone],
        "Python": [{python for c in each for python in c.pythons} for each in alone],
    }
    if shared := set.intersection(*needs["CUDA"]):
        cudnn = [{series(c.cudnn) for c in each if c.cudnn and c.cuda in shared} for each in alone]
        needs["cuDNN"] = cudnn
    for label, sets in needs.items():
        if not set.intersection(*(each for each in sets if each), set().union(*sets)) and any(sets):
            pairs = zip(wants, sets, strict=True)
            told = [f"{want} has {span(values)}" for want, values in pairs if values]
            return f"{start} one {label}: {', and '.join(told)}."
    return f"{start} one CUDA, one cuDNN and one Python."


def _label(candidate: Candidate) -> str:
    part = next((p for p in candidate.parts if p.build.index == "vendor"), candidate.parts[0])
    return part.label(candidate.cuda or "")


def _broken(candidate: Candidate, machines: Sequence[Machine]) -> list[Problem]:
    return list(judge(candidate.parts, candidate.cuda or "", candidate.cudnn, machines).problems)


def _behind(newest: Candidate, machines: Sequence[Machine]) -> bool:
    """Whether a machine's driver, or the last driver for its GPU, is too old for the newest."""
    return any(judge_driver(newest.cuda or "", machine).problems for machine in machines)


def _distance(found: Sequence[Problem]) -> tuple[int, int]:
    """A driver can be changed and a GPU cannot, so a stack with kernels for it is closer."""
    return sum(problem.cause is Cause.ARCH_UNSUPPORTED for problem in found), len(found)


def _existing(wants: Sequence[Want], pins: Request) -> Iterator[Candidate]:
    return candidates(wants, pins, (), vendor=True)


@until_reload
def _all(
    wants: tuple[Want, ...], pins: Request, machines: tuple[Machine, ...], vendor: bool
) -> tuple[Candidate, ...]:
    return tuple(candidates(wants, pins, machines, vendor=vendor))


@until_reload
def _no_such_build(wants: tuple[Want, ...], request: Request) -> str:
    for want in wants:
        if not any(_existing([want], Request())):
            newer = " `envbuild refresh` learns newer releases from the index."
            return _unsatisfied(want) + newer * beyond_matrix(want)
    subject = " with ".join(map(str, wants))
    if request.as_of and any(_existing(wants, structs.replace(request, as_of=None))):
        return f"No such build of {subject or 'Python'} existed on {request.as_of}."
    request = structs.replace(request, as_of=None)
    if allowed := request.requires_python:
        request = structs.replace(request, requires_python=None)
        if known := offered("python", wants, request, (), vendor=True):
            what = f"build of {subject}" if wants else "image"
            return f"No {what} has Python {allowed}. There is Python {', '.join(known)}."
    # Drop one pin after another: the one whose loss lets something through is at fault.
    relaxed = request
    for field, label in _PINS:
        wanted, relaxed = getattr(relaxed, field), structs.replace(relaxed, **{field: None})
        if wanted and any(_existing(wants, relaxed)):
            known = offered(field, wants, relaxed, (), vendor=True)
            kept = "".join(f", {n} {v}" for f, n in _PINS if (v := getattr(relaxed, f)))
            offer = f"There is {label} {', '.join(known)}" if known else f"It uses no {label}"
            what = f"build of {subject}{kept}" if wants else "image"
            return f"No {what} has {label} {wanted}. {offer}."
    raise AssertionError("a request with no pins left has candidates")


def beyond_matrix(want: Want) -> bool:
    """Whether a release is wanted that may have come out after the matrix was written."""
    framework = want.framework
    if framework.name not in REFRESHED:
        return False
    for item in want.requirements:
        known = _releases(framework, item.name)
        # No variant of a known release is ever learnt.
        clauses = (str(clause).partition("+")[0] for clause in item.specifier)
        allowed = SpecifierSet(",".join(clauses))
        late = any(floor >= recent(known) for floor in floors(allowed))
        if late and not any(allowed.contains(version(release)) for release in known):
            return True
    return False


def _releases(framework: Framework, name: str) -> set[str]:
    """The known releases of a framework under one of its names, or of one of its companions."""
    if name in framework.companions:
        return {r for build in framework.builds for r in build.companions.get(name, ())}
    return {build.version for build in _builds(framework, name)}


def _builds(framework: Framework, name: str) -> Sequence[Build]:
    return [build for build in framework.builds if build.package == name] or framework.builds


def _unsatisfied(want: Want) -> str:
    """Why no build at all satisfies what is said of one framework, and what there is."""
    framework = want.framework
    name, start = framework.name, f"No known GPU build satisfies {want}."

    def best(*items: Requirement) -> Candidate | None:
        return next(_existing([Want(framework, items)], Request()), None)

    if found := best(*want.requirements):
        build = found.parts[0].build
        if clash := want.clash(build, found.pythons[0]):
            return f"{name} {build.version} needs {clash[0]}, which conflicts with {clash[1]}."
    own = [item for item in want.requirements if item.name not in framework.companions]
    if any(item.specifier for item in own) and (found := best(*own)):
        build = found.parts[0].build
        asked = {item.name for item in want.requirements}
        pairs = [
            f"{key} {releases[0]}" for key, releases in build.companions.items() if key in asked
        ]
        return f"{start} {name} {build.version} goes with {' and '.join(pairs)}."
    unknown = next((item for item in want.requirements if not best(item)), None)
    if unknown is None:
        named = dict.fromkeys(f"{item.name}{item.specifier}" for item in want.requirements)
        return f"{' and '.join(named)} conflict: no one build of {name} satisfies them together."
    wanted = version_named([unknown])
    if unknown.name in framework.companions:
        name = unknown.name
    elif wanted and wanted.local:
        builds = _builds(framework, unknown.name)
        same = [b for b in builds if version(b.version) == version(wanted.public)]
        if variants := sorted(f"+{build.variant}" for build in same if build.variant):
            return f"{start} {name} {wanted.public} comes as {', '.join(variants)}."
    known = _releases(framework, unknown.name)
    near = ", ".join(sorted(by_nearness(known, wanted)[:3], key=version))
    return f"{start} The nearest known releases of {name} are {near}."
