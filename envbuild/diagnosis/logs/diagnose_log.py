"""Text to cause, facts, advice and a command."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from envbuild.diagnosis.logs.log_facts import Mentions, is_named, release_named
from envbuild.diagnosis.logs.logged_stack import Situation, parsed_release, problems, situation
from envbuild.diagnosis.logs.ranking import Decision, decide
from envbuild.diagnosis.logs.scan import Sighting, scan
from envbuild.diagnosis.logs.signatures import GUESSES, advice, profile
from envbuild.diagnosis.logs.suggested_stack import Cure, cure
from envbuild.indexes.settings import Sources
from envbuild.indexes.urls import without_credentials
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import satisfies
from envbuild.model.stack import Stack
from envbuild.model.target import Target
from envbuild.util.textfile import PIECE


class Diagnosis(Struct, frozen=True):
    """What a failure's text shows, and what to do about it."""

    cause: Cause
    summary: str
    candidates: tuple[Cause, ...]
    """Where the text cannot decide, all that it may mean. The first step of ``fix`` tells which."""
    evidence: tuple[str, ...]
    facts: dict[str, str]
    """Only what the text states."""
    notes: tuple[str, ...]
    """What the matrix says of those facts."""
    fix: tuple[str, ...]
    command: str | None


def diagnose_text(text: str, target: Target | None = None, stack: Stack | None = None) -> Diagnosis:
    """Explain a failure. ``target`` and ``stack`` say where it ran, if the caller knows."""
    return diagnose_stream(_pieces(text), target, stack, vendor=Sources.discover().vendor_allowed)


diagnose = diagnose_text
"""Its name in the public API."""


def diagnose_stream(
    pieces: Iterable[str], target: Target | None, stack: Stack | None, *, vendor: bool
) -> Diagnosis:
    mentions = Mentions()
    sightings = scan(pieces, mentions)
    raised_by = decide(sightings).signature.framework
    facts = mentions.facts(raised_by)
    found = situation(facts, mentions, raised_by, target, stack)
    broken = problems(found)
    decision = decide(sightings, _suspected(found, broken))
    remedy = _cure(decision, found, vendor)
    return Diagnosis(
        cause=decision.cause,
        summary=decision.signature.means,
        candidates=decision.candidates,
        evidence=tuple(map(_printable, decision.evidence)),
        facts=facts,
        notes=tuple(problem.message for problem in broken),
        fix=(
            *_steps(decision, found.framework, _remarks(sightings, decision.cause, found.target)),
            *_limits(found, decision.cause),
            *remedy.steps,
        ),
        command=remedy.command,
    )


def cause_shown(text: str, *, on_cpu: bool = False) -> Cause | None:
    """The cause of a failure, if its text leaves no doubt of a fault. It reads no facts.

    What was given no GPU is expected to warn that it found none.
    """
    expected = ("warning", Cause.DRIVER_UNAVAILABLE) if on_cpu else None
    sightings = (s for s in scan(_pieces(text)) if s.signature.rank != "clue")
    decision = decide([s for s in sightings if (s.signature.rank, s.signature.cause) != expected])
    is_guess = decision.signature.rank in ("vague", *GUESSES) and decision.candidates
    return None if is_guess or decision.cause in (Cause.UNKNOWN, Cause.NONE) else decision.cause


def advice_on(cause: Cause, text: str, framework: str | None) -> tuple[str, ...]:
    """The steps for a failure whose cause is settled, as specific as its text allows."""
    decision = decide(scan(_pieces(text)))
    if decision.cause is cause and (decision.signature.fix or decision.check):
        return _steps(decision, framework, ())
    return () if cause is Cause.UNKNOWN else _usual_steps(cause, framework)


def _suspected(found: Situation, broken: Iterable[Problem]) -> Iterator[Cause]:
    if found.release and (found.release.local or "").startswith("cpu"):
        yield Cause.CPU_ONLY_BUILD
    yield from (problem.cause for problem in broken)


def _pieces(text: str) -> Iterator[str]:
    return (text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _printable(line: str) -> str:
    """Less a URL's login, and what could steer a terminal or turn its text round."""
    line = without_credentials(line).replace("\t", " ")
    return "".join(character if character.isprintable() else "?" for character in line)


def _steps(decision: Decision, framework: str | None, remarks: Iterable[str]) -> tuple[str, ...]:
    signature = decision.signature
    check = [decision.check] if decision.check else []
    own = signature.fix if signature.cause is decision.cause else ()
    return (*check, *remarks, *(own or _usual_steps(decision.cause, framework)))


def _usual_steps(cause: Cause, framework: str | None) -> tuple[str, ...]:
    return (*profile(framework).fix.get(cause, ()), *advice()[cause].fix)


def _remarks(sightings: Sequence[Sighting], cause: Cause, target: Target) -> Iterator[str]:
    for row in (sighting.signature for sighting in sightings):
        if row.rank == "remark" and row.cause is cause:
            gpus = [
                machine.gpu_label
                for machine in target.machines
                if machine.compute_capability
                and satisfies(machine.compute_capability, row.capabilities or "")
            ]
            if gpus or not row.capabilities:
                yield from (step.replace("{gpu}", "".join(gpus[:1])) for step in row.fix)


def _cure(decision: Decision, found: Situation, vendor: bool) -> Cure:
    cause, signature = decision.cause, decision.signature
    if cause in (Cause.UNKNOWN, Cause.NONE):
        return Cure(())
    if reason := advice()[cause].no_image:
        return Cure((reason,))
    curable = profile(found.framework).image_cures
    if not signature.image or (curable is not None and cause not in curable):
        return Cure(("A new image alone would not cure this.",))
    if cause is Cause.NO_SUCH_BUILD:
        refusal = " ".join(decision.evidence)
        if not found.framework or not is_named(found.framework, refusal):
            return Cure(())
        wished = release_named(found.framework, refusal)
        found = found._replace(release=parsed_release(wished) or found.release)
    own = signature.packages if signature.framework == found.framework else ()
    return cure(cause, found, own, devel=signature.devel, vendor=vendor)


def _limits(found: Situation, cause: Cause) -> Iterator[str]:
    """What an old GPU rules out, for whoever is about to install something else."""
    if advice()[cause].no_image or cause in (Cause.UNKNOWN, Cause.NONE):
        return
    for machine in found.target.machines:
        row = GLOBAL.architectures.get(machine.compute_capability or "")
        if row and row.last_cuda and row.last_driver:
            yield (
                f"The {machine.gpu_label} has compute capability {row.capability}: "
                f"install no CUDA after {row.last_cuda}, and no driver after {row.last_driver}."
            )
