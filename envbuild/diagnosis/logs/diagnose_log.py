"""Diagnose a failure from its log: the cause, the facts, the fix and a command to run."""

from collections.abc import Iterable

from msgspec import Struct

from envbuild.diagnosis.logs.fix_steps import collect_remarks, describe_gpu_limits, list_fix_steps
from envbuild.diagnosis.logs.log_facts import FactCollector
from envbuild.diagnosis.logs.logged_stack import find_broken_rules, infer_logged_stack
from envbuild.diagnosis.logs.ranking import choose_cause
from envbuild.diagnosis.logs.scan import scan_log, scan_text, split_into_chunks
from envbuild.diagnosis.logs.signatures import GUESS_RANKS
from envbuild.diagnosis.logs.suggested_stack import suggest_image
from envbuild.indexes.settings import Sources
from envbuild.indexes.urls import without_credentials
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import Matrix, load_matrix
from envbuild.model.stack import Stack
from envbuild.model.target import Target


class Diagnosis(Struct, frozen=True):
    """What a failure's log shows, and what to do about it."""

    cause: Cause
    summary: str
    candidates: tuple[Cause, ...]
    """The possible causes, if the log does not show which is the real one. Otherwise empty.

    If there are candidates, the first step of ``fix`` says how to find out which is the real cause.
    """
    evidence: tuple[str, ...]
    facts: dict[str, str]
    """The versions and the GPU that the log itself states."""
    notes: tuple[str, ...]
    """A message for each compatibility rule that the logged versions and GPU break."""
    fix: tuple[str, ...]
    command: str | None
    """The ``envbuild make`` command for an image without the fault, if an image would help."""


def diagnose(
    text: str,
    target: Target | None = None,
    stack: Stack | None = None,
    *,
    matrix: Matrix | None = None,
) -> Diagnosis:
    """Explain a failure from its log.

    Pass ``target`` and ``stack`` if you know the machine and the versions that the program ran
    with. They take precedence over what the log states.
    """
    vendor = Sources.discover().vendor_allowed
    chunks = split_into_chunks(text)
    return diagnose_stream(chunks, target, stack, vendor=vendor, matrix=matrix or load_matrix())


def diagnose_stream(
    chunks: Iterable[str],
    target: Target | None,
    stack: Stack | None,
    *,
    vendor: bool,
    matrix: Matrix,
) -> Diagnosis:
    """Explain a failure from a log that is read in chunks, and is never held in memory whole.

    ``vendor`` says whether the suggested stack may come from a vendor's index, such as PyTorch's.
    """
    collector = FactCollector(matrix)
    matches = scan_log(chunks, collector)
    # The cause is chosen twice. The first choice tells which framework the facts are about, and
    # the rules that those facts break can then settle a cause that the log leaves in doubt.
    raised_by = choose_cause(matches).signature.framework
    logged = infer_logged_stack(collector, raised_by, target, stack, matrix)
    broken_rules = find_broken_rules(logged, matrix)
    suspected = [problem.cause for problem in broken_rules]
    if logged.release and (logged.release.local or "").startswith("cpu"):
        suspected.insert(0, Cause.CPU_ONLY_BUILD)
    decision = choose_cause(matches, suspected)

    remarks = collect_remarks(matches, decision.cause, logged.target)
    steps = list_fix_steps(decision, logged.framework, remarks)
    steps += describe_gpu_limits(decision.cause, logged.target, matrix)
    suggestion = suggest_image(decision, logged, matrix, vendor=vendor)
    if suggestion.explanation:
        steps.append(suggestion.explanation)
    return Diagnosis(
        cause=decision.cause,
        summary=decision.signature.means,
        candidates=decision.candidates,
        evidence=tuple(map(_make_printable, decision.evidence)),
        facts=collector.summarize_facts(raised_by),
        notes=tuple(problem.message for problem in broken_rules),
        fix=tuple(steps),
        command=suggestion.command,
    )


def find_definite_cause(text: str, *, on_cpu: bool = False) -> Cause | None:
    """Return the cause that an error text shows, or None if it would only be a guess.

    Pass ``on_cpu`` if the program was run without a GPU on purpose. Warnings that no GPU was found
    are then ignored.
    """
    matches = []
    for match in scan_text(text):
        signature = match.signature
        warns_of_no_gpu = (
            signature.rank == "warning" and signature.cause is Cause.DRIVER_UNAVAILABLE
        )
        if signature.rank != "clue" and not (on_cpu and warns_of_no_gpu):
            matches.append(match)
    decision = choose_cause(matches)
    is_guess = decision.signature.rank in ("vague", *GUESS_RANKS) and decision.candidates
    if is_guess or decision.cause in (Cause.UNKNOWN, Cause.NONE):
        return None
    return decision.cause


def _make_printable(line: str) -> str:
    """Make a log line safe to print, by removing credentials from URLs and hiding control codes.

    Each unprintable character, such as a terminal escape or a right-to-left mark, becomes ``?``.
    """
    line = without_credentials(line).replace("\t", " ")
    return "".join(character if character.isprintable() else "?" for character in line)
