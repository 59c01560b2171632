"""Finding signatures in a text of any length, in one pass and in bounded memory."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

from msgspec import structs

from envbuild.diagnosis.logs import tracebacks
from envbuild.diagnosis.logs.log_cleanup import lines_of, plain_pieces, without_repeats
from envbuild.diagnosis.logs.log_facts import CUES, Mentions
from envbuild.diagnosis.logs.phrases import Phrase, folded, loosened, squeezed, words_in
from envbuild.diagnosis.logs.signatures import GUESSES, Signature, signatures, terms
from envbuild.diagnosis.logs.terms import Words
from envbuild.matrix.causes import Cause

# More than any phrase spans, so that the end of a piece cuts none.
_MARGIN = 2000
_LONGEST_LINE = 500
# A phrase that keeps turning up in listed source code is not followed through a whole piece.
_TRIES = 20
# Beside one of these, no weaker pattern can change the answer.
_DEFINITE = ("root", "error", "bug")
# The program went on after these, whatever error they quote.
_SURVIVED = ("warning", "harmless")
# What stands in for a message that hides others, and how far the rest of it may go on.
_HIDDEN, _MESSAGE = b"z", 120


class Sighting(NamedTuple):
    """The first place where a signature shows."""

    signature: Signature
    place: tuple[int, int, int]
    """Earlier ones sort first, and of two that start together, the longer."""
    line: str


class _Window(NamedTuple):
    """A piece of the text, between its neighbours' ends."""

    before: str
    piece: str
    after: str


_Span = tuple[int, int]
_Wanted = list[tuple[int, Phrase]]
"""Wordings, each with its signature's index."""


def scan(pieces: Iterable[str], mentions: Mentions | None = None) -> list[Sighting]:
    """Each signature that the text shows. ``mentions`` is given the parts that may state facts."""
    rows = signatures()
    wanted = [(index, phrase) for index, row in enumerate(rows) for phrase in row.wordings]
    hiding = [(index, phrase) for index, phrase in wanted if rows[index].hides]
    found: dict[int, Sighting] = {}
    cues = set(CUES)
    for number, window in enumerate(_windows(pieces)):
        whole = "".join(window)
        # Most of a long log lacks a word of every phrase. Its ends are searched for split ones too.
        is_end, words = not (window.before and window.after), words_in(folded(whole))
        likely, hides = (each if is_end else _among(each, words) for each in (wanted, hiding))
        # A warning that keeps coming back costs little, once the steps between are left out.
        is_worth = is_end or (likely and _search(_thinned(window), number, likely, hides))
        new = _search(window, number, likely, hides) if is_worth else {}
        if is_end or new:
            # Patterns are too slow for a whole log. A failure is at its end, or beside a phrase.
            new |= _search_loosely(window, number, hides, found | new)
            found |= new
            wanted = [each for each in wanted if each[0] not in new]
        if mentions is not None and (is_end or new or cues & words):
            mentions.read(without_repeats(lines_of(whole)))
            cues -= words
    return list(found.values())


def _among(wanted: _Wanted, words: set[bytes]) -> _Wanted:
    return [each for each in wanted if each[1].words <= words]


def _thinned(window: _Window) -> _Window:
    return window._replace(piece=without_repeats(window.piece))


def _windows(pieces: Iterable[str]) -> Iterator[_Window]:
    before = ""
    for piece, following in pairwise(chain(filter(None, plain_pieces(pieces)), [""])):
        # Whole words, so that no version loses its last digits.
        after = following[:_MARGIN].rpartition(" ")[0] if len(following) > _MARGIN else following
        yield _Window(before, piece, after or following[:1])
        before = piece[-_MARGIN:].split(" ", 1)[-1] or " "


def _search(window: _Window, number: int, likely: _Wanted, hiding: _Wanted) -> dict[int, Sighting]:
    lines = _Window(*map(lines_of, window))
    letters = squeezed(folded("".join(lines)))
    possible = [(index, phrase.pattern) for index, phrase in likely if phrase.is_possible(letters)]
    return _sightings(lines, number, possible, hiding) if possible else {}


def _search_loosely(
    window: _Window, number: int, hiding: _Wanted, seen: dict[int, Sighting]
) -> dict[int, Sighting]:
    is_definite = any(each.signature.rank in _DEFINITE for each in seen.values())
    rows = [
        (index, row)
        for index, row in enumerate(signatures())
        if index not in seen and (row.rank in (*_DEFINITE, "clue") or not is_definite)
    ]
    patterns = [(index, loosened(each)) for index, row in rows for each in row.patterns]
    rules = [(index, rule) for index, row in rows for rule in row.together]
    # A vague message's own words are no reason to guess at what it means.
    vague = [
        (index, each.signature) for index, each in seen.items() if each.signature.rank == "vague"
    ]
    hiding = [
        *hiding,
        *((i, phrase) for i, row in vague if not row.own_frame for phrase in row.wordings),
    ]
    lines = _Window(*(without_repeats(lines_of(part)) for part in window))
    return _sightings(lines, number, patterns, hiding, rules)


def _sightings(
    lines: _Window,
    number: int,
    patterns: list[tuple[int, re.Pattern[bytes]]],
    hiding: _Wanted,
    rules: Sequence[tuple[int, str]] = (),
) -> dict[int, Sighting]:
    text, start, end = "".join(lines), len(lines.before), len(lines.before) + len(lines.piece)
    whole = folded(text)
    patterns = [each for each in patterns if each[1].search(whole, start)]
    if not (patterns or rules):
        return {}
    letters = squeezed(whole)
    rows, spans = signatures(), defaultdict[int, list[_Span]](list)
    present = [(rows[index], phrase) for index, phrase in hiding if phrase.is_possible(letters)]
    unwarned = _without([phrase for row, phrase in present if row.rank in _SURVIVED], whole)
    rest = _without([phrase for row, phrase in present if row.rank not in _SURVIVED], unwarned)

    def seen_by(row: Signature) -> bytes:
        return (whole if row.rank in _SURVIVED else unwarned) if row.hides else rest

    hits: list[tuple[int, Iterator[_Span]]] = [
        (index, map(re.Match.span, pattern.finditer(seen_by(rows[index]), start)))
        for index, pattern in patterns
    ]
    if rules:
        words = Words(_cased(rest, text), terms())
        hits += [(index, words.together(rule, rows[index].reach)) for index, rule in rules]
    for index, each in hits:
        for span in islice(each, _TRIES):
            if start < span[1] and span[0] < end and _counts(rows[index], text, rest, span):
                spans[index].append(span)
    return {index: _sighting(index, number, text, each) for index, each in spans.items()}


def _sighting(index: int, number: int, text: str, spans: list[_Span]) -> Sighting:
    row, (start, end) = signatures()[index], min(spans)
    if row.rank == "error" and all(tracebacks.is_in_python_warning(text, at) for at, _ in spans):
        row = structs.replace(row, rank="warning")
    if row.rank == "guess":
        errors = [span for span in spans if not tracebacks.is_in_warning(text, *span)]
        start, end = min(errors or spans)
        if not errors:
            row = structs.replace(row, rank="hint", candidates=(Cause.NONE, *row.candidates))
    # Guesses are listed from the narrowest to the widest, which says more than their places.
    place = (index, 0, 0) if row.rank in GUESSES else (number, start, -end)
    return Sighting(row, place, _line(text, start, end))


def _without(phrases: Sequence[Phrase], text: bytes) -> bytes:
    for phrase in phrases:
        text = phrase.pattern.sub(lambda hit: _HIDDEN * len(hit[0]), text)
    return text


def _cased(rest: bytes, text: str) -> bytes:
    """The text in its own letter case, less what is hidden."""
    cased = bytearray(text.encode("ascii", "replace"))
    for hit in re.finditer(b"%s{4,}" % _HIDDEN, rest):
        cased[hit.start() : hit.end()] = hit[0]
    return bytes(cased)


def _counts(row: Signature, text: str, rest: bytes, span: _Span) -> bool:
    start, end = span
    if row.rank not in ("clue", "remark") and tracebacks.is_only_quoted(text, start):
        return False
    if row.rank in (*GUESSES, "doubt") and tracebacks.is_in_warning(text, start, end):
        is_known = _HIDDEN * 12 in rest[max(start - _MESSAGE, 0) : end + _MESSAGE]
        if is_known or row.rank != "guess" or row.cause is Cause.NOT_ENVIRONMENT:
            return False
    if row.plain_message and not tracebacks.has_plain_message(text, start, end):
        return False
    return not row.own_frame or tracebacks.is_raised_by_user(text, start, end)


def _line(text: str, start: int, end: int) -> str:
    """The lines that hold a stretch of the text. Of a long one, the whole words around it."""
    first = text.rfind("\n", 0, start) + 1
    last = text.find("\n", end) % (len(text) + 1)
    if last - first > _LONGEST_LINE:
        if start - first > 120:
            first = text.find(" ", start - 120, start) + 1 or start
        if last - end > 200:
            last = max(text.rfind(" ", end, end + 200), end)
    return " ".join(part.strip() for part in text[first:last].split("\n")).strip("*` ")
