"""Choose the cause of a failure from the known messages (signatures) found in its log.

Each signature has a rank, such as ``error``, ``warning`` or ``guess``, which says how strong it is
as evidence. docs/development/diagnosis-data.md lists the ranks.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from envbuild.diagnosis.logs.scan import SignatureMatch
from envbuild.diagnosis.logs.signatures import GUESS_RANKS, RANKS, Signature
from envbuild.matrix.causes import Cause

_MAX_EVIDENCE_LINES = 5
_NVIDIA_ONLY_CAUSES = (Cause.PTX_TOO_NEW, Cause.DRIVER_MISMATCH, Cause.CUDNN_MISMATCH)
_ONLY_A_WARNING = (
    "This is only a warning, and the error after it may have another cause. "
    "It does if the program also fails on the CPU."
)
_UNKNOWN_ERROR = "The log also mentions an error that envbuild does not know. Read that first."
_NO_SIGNATURE = Signature(
    Cause.UNKNOWN, "The log contains no error that envbuild knows.", ("x",), source="envbuild"
)


class CauseDecision(NamedTuple):
    """The cause of a failure, and the signature and log lines that support it."""

    signature: Signature
    cause: Cause
    candidates: tuple[Cause, ...]
    """Every possible cause, most likely first. It is empty if the cause is certain."""
    check: str | None
    """An instruction for the user, on how to find out which candidate is the real cause."""
    evidence: tuple[str, ...]


def choose_cause(
    matches: Sequence[SignatureMatch], suspected: Iterable[Cause] = ()
) -> CauseDecision:
    """Decide the cause of a failure from the known messages that were found in its log.

    The match with the strongest rank decides. If several have that rank, the earliest in the log
    decides, because later errors are usually its consequences.

    ``suspected`` lists the faults that the logged stack is known to have, such as a driver that is
    too old. If the log leaves several causes possible and one is suspected, that one is chosen.
    """
    ranked = [match for match in matches if match.signature.rank not in ("clue", "remark")]
    if not ranked:
        return CauseDecision(_NO_SIGNATURE, Cause.UNKNOWN, (), None, ())
    ranked.sort(key=_strongest_first)
    signatures = [match.signature for match in ranked]

    best = signatures[0]
    if best.rank == "warning":
        best = _choose_among_warnings(signatures)
    if best.rank == "vague":
        best = _find_explaining_guess(best, signatures) or best

    cause = _apply_clues(best, matches)
    candidates = _list_candidates(best, cause, signatures)
    check = best.check
    if not candidates:
        doubt = _describe_doubt(best, signatures)
        if doubt:
            candidates = (cause, Cause.UNKNOWN)
            check = doubt

    for suspect in suspected:
        if suspect in candidates:
            return CauseDecision(best, suspect, (), None, _collect_evidence(ranked, best, suspect))
    return CauseDecision(best, cause, candidates, check, _collect_evidence(ranked, best, cause))


def recognize_other_hardware(
    matches: Sequence[SignatureMatch], *, has_nvidia_gpu: bool
) -> CauseDecision | None:
    """Return the decision ``other-hardware`` if a log is not from an NVIDIA GPU, and else None.

    An error of that hardware's own libraries always decides. A clue, such as a Radeon's name, does
    not if the machine is known to have an NVIDIA GPU or driver too, or an error shows that it has.
    """
    for match in matches:
        if match.signature.cause in _NVIDIA_ONLY_CAUSES and match.signature.rank == "root":
            has_nvidia_gpu = True
    ranks = ("root",) if has_nvidia_gpu else ("root", "clue")
    signs = [
        match
        for match in matches
        if match.signature.cause is Cause.OTHER_HARDWARE and match.signature.rank in ranks
    ]
    if not signs:
        return None
    signs.sort(key=_strongest_first)
    best = signs[0].signature
    return CauseDecision(best, best.cause, (), None, _collect_evidence(signs, best, best.cause))


def _strongest_first(match: SignatureMatch) -> tuple[int, bool, tuple[int, ...]]:
    signature = match.signature
    comes_later = False
    if signature.rank == "warning":
        # Put a warning of a missing driver first. Without a driver, other problems do not matter.
        comes_later = signature.cause is not Cause.DRIVER_UNAVAILABLE
    elif signature.rank == "vague":
        # Blame the user's own code last.
        comes_later = signature.own_frame
    return RANKS.index(signature.rank), comes_later, match.sort_key


def _choose_among_warnings(signatures: Sequence[Signature]) -> Signature:
    """Choose the signature that decides the cause when the strongest match is only a warning.

    The log may also have errors that are weak evidence (ranks ``vague`` and ``guess``). The first
    choice is a warning whose cause could explain one of those errors.

    If no warning could, and all those errors usually mean a bug in the user's program, choose the
    first error that has other possible causes too. Otherwise, choose the first warning.
    """
    warnings = [signature for signature in signatures if signature.rank == "warning"]
    errors = [signature for signature in signatures if signature.rank in ("vague", "guess")]
    for warning in warnings:
        if any(warning.cause in error.possible_causes for error in errors):
            return warning
    if all(error.cause is Cause.NOT_ENVIRONMENT for error in errors):
        for error in errors:
            # An error without candidates, such as an IndexError, may follow from having no GPU.
            if error.candidates:
                return error
    return warnings[0]


def _find_explaining_guess(vague: Signature, signatures: Sequence[Signature]) -> Signature | None:
    """Find a weaker match in the log which shows that a vague error does not have its usual cause.

    A ``vague`` signature has a usual cause and some other possible causes. Return the first
    ``guess`` among the matched ``signatures`` that names one of those other causes. Return None if
    there is no such guess, or if any guess agrees with the usual cause.
    """
    guesses = [guess for guess in signatures if guess.rank == "guess" and not guess.plain_message]
    if any(guess.cause is vague.cause for guess in guesses):
        return None
    allows_any_cause = Cause.UNKNOWN in vague.possible_causes
    for guess in guesses:
        if allows_any_cause or guess.cause in vague.candidates:
            return guess
    return None


def _apply_clues(best: Signature, matches: Sequence[SignatureMatch]) -> Cause:
    """Return the most likely cause of ``best``, the signature that decides the diagnosis.

    This is the signature's usual cause, unless a clue in the log points to another of its possible
    causes. A clue is a line that is not itself an error, such as a ``docker run`` command.
    """
    for match in matches:
        clue = match.signature
        if clue.rank == "clue" and clue.cause in best.candidates and best.cause in clue.candidates:
            return clue.cause
    return best.cause


def _list_candidates(
    best: Signature, cause: Cause, signatures: Sequence[Signature]
) -> tuple[Cause, ...]:
    if not best.candidates:
        return ()
    candidates: list[Cause] = [
        likely for likely in (cause, best.cause) if likely is not Cause.UNKNOWN
    ]
    if best.rank in GUESS_RANKS:
        # A guess is so weak that every warning and every other guess competes with it.
        candidates += [rival.cause for rival in signatures if rival.rank in ("warning", "guess")]
    candidates += best.candidates
    return tuple(dict.fromkeys(candidates))


def _describe_doubt(best: Signature, signatures: Sequence[Signature]) -> str | None:
    """Return a caution for the user if the recognised message may not be why the program failed.

    This applies if ``best``, the signature that decides the diagnosis, is only a warning or a
    harmless note, and the log also has signs of an error that ``best`` does not explain. Otherwise,
    return None.
    """
    if best.rank == "harmless" and any(other.rank == "doubt" for other in signatures):
        return _UNKNOWN_ERROR
    if best.rank == "warning":
        failures = [
            other for other in signatures if other.rank in ("vague", *GUESS_RANKS, "failure")
        ]
        explains_failure = any(best.cause in failure.possible_causes for failure in failures)
        if failures and not explains_failure:
            return _ONLY_A_WARNING
    return None


def _collect_evidence(
    ranked: Sequence[SignatureMatch], best: Signature, cause: Cause
) -> tuple[str, ...]:
    lines = []
    for match in ranked:
        supports_cause = cause is not Cause.UNKNOWN and cause in match.signature.possible_causes
        if match.signature is best or supports_cause:
            lines.append(match.line)
    return tuple(dict.fromkeys(lines))[:_MAX_EVIDENCE_LINES]
