"""Which of the signatures in a text is the cause."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from envbuild.diagnosis.logs.scan import Sighting
from envbuild.diagnosis.logs.signatures import GUESSES, RANKS, Signature
from envbuild.matrix.causes import Cause

_MOST_LINES = 5
_NO_CAUSE = ("clue", "remark")
_MEND_AND_SEE = (
    "This is only a warning, and the error after it may have another cause. "
    "If it also fails on the CPU, it has."
)
_READ_THE_ERROR = "The text also speaks of an error that envbuild does not know. Read that first."
_NOTHING = Signature(
    Cause.UNKNOWN, "The text holds no error that envbuild knows.", ("x",), source="envbuild"
)


class Decision(NamedTuple):
    signature: Signature
    cause: Cause
    candidates: tuple[Cause, ...]
    """Where the text cannot decide, all that it may mean, likeliest first."""
    check: str | None
    evidence: tuple[str, ...]


def decide(sightings: Sequence[Sighting], suspected: Iterable[Cause] = ()) -> Decision:
    """The strongest rank wins, and within one the first, since later errors follow from it.

    ``suspected`` are the causes that the stated stack has in it, such as a broken rule.
    """
    ranked = sorted((s for s in sightings if s.signature.rank not in _NO_CAUSE), key=_strength)
    if not ranked:
        return Decision(_NOTHING, Cause.UNKNOWN, (), None, ())
    rows = [sighting.signature for sighting in ranked]
    best = _best_beside_warnings(rows) if rows[0].rank == "warning" else rows[0]
    best = _explanation(best, rows) or best
    clues = [sighting.signature for sighting in sightings if sighting.signature.rank == "clue"]
    cause, candidates, check = _likeliest(best, clues), _candidates(best, rows), best.check
    if candidates and cause is not Cause.UNKNOWN:
        candidates = tuple(dict.fromkeys((cause, *candidates)))
    if not candidates and (doubt := _doubt(best, rows)):
        candidates, check = (cause, Cause.UNKNOWN), doubt
    if settled := next((each for each in suspected if each in candidates), None):
        cause, candidates, check = settled, (), None
    agreeing = [
        sighting
        for sighting in ranked
        if sighting.signature is best
        or (cause is not Cause.UNKNOWN and cause in _meanings(sighting.signature))
    ]
    lines = list(dict.fromkeys(sighting.line for sighting in agreeing))
    return Decision(best, cause, candidates, check, tuple(lines[:_MOST_LINES]))


def _best_beside_warnings(rows: Sequence[Signature]) -> Signature:
    """The warning that explains the error. An error in the program's data needs none."""
    warnings = [row for row in rows if row.rank == "warning"]
    errors = [row for row in rows if row.rank in ("vague", "guess")]
    meant = {cause for row in errors for cause in _meanings(row)}
    if explaining := [row for row in warnings if row.cause in meant]:
        return explaining[0]
    # Those without candidates may as well follow from an empty list of GPUs.
    own = [row for row in errors if row.cause is Cause.NOT_ENVIRONMENT]
    return next((row for row in own if row.candidates and own == errors), warnings[0])


def _explanation(best: Signature, rows: Sequence[Signature]) -> Signature | None:
    """The guess at other words in the text that tells a vague error's meanings apart."""
    guesses = [row for row in rows if row.rank == "guess" and not row.plain_message]
    if best.rank != "vague" or any(row.cause is best.cause for row in guesses):
        return None
    is_open = Cause.UNKNOWN in _meanings(best)
    return next((row for row in guesses if is_open or row.cause in best.candidates), None)


def _likeliest(best: Signature, clues: Iterable[Signature]) -> Cause:
    fitting = (c for c in clues if c.cause in best.candidates and best.cause in c.candidates)
    return next(fitting, best).cause


def _candidates(best: Signature, rows: Sequence[Signature]) -> tuple[Cause, ...]:
    """A guess has every warning and every other guess for a rival."""
    if not best.candidates:
        return ()
    own = [best.cause] * (best.cause is not Cause.UNKNOWN)
    rivals = [
        row.cause for row in rows if row.rank in ("warning", "guess") and best.rank in GUESSES
    ]
    return tuple(dict.fromkeys((*own, *rivals, *best.candidates)))


def _doubt(best: Signature, rows: Sequence[Signature]) -> str | None:
    """The check to make where something failed, and nothing but a warning was recognised."""
    if best.rank == "harmless":
        return _READ_THE_ERROR if any(row.rank == "doubt" for row in rows) else None
    failures = [row for row in rows if row.rank in ("vague", *GUESSES, "failure")]
    is_tied = any(best.cause in _meanings(row) for row in failures)
    return _MEND_AND_SEE if best.rank == "warning" and failures and not is_tied else None


def _strength(sighting: Sighting) -> tuple[int, bool, tuple[int, ...]]:
    row = sighting.signature
    # Without a driver, missing libraries do not matter. The program is blamed last.
    gives_way = {
        "warning": row.cause is not Cause.DRIVER_UNAVAILABLE,
        "vague": row.own_frame,
    }
    return RANKS.index(row.rank), gives_way.get(row.rank, False), sighting.place


def _meanings(signature: Signature) -> tuple[Cause, ...]:
    return (signature.cause, *signature.candidates)
