"""Search a log of any length for known messages (signatures), in one pass and bounded memory.

The log is read in chunks. A signature's ``phrases`` are searched for in every chunk, after quick
tests that rule out most of them. Its regular expressions (``patterns``) and nearby-word rules
(``together``) are slower. They are tried only on the first chunk, the last chunk, and chunks in
which a phrase has matched.

To *mask* a message is to overwrite it with filler letters, so that no other signature matches
inside it. This is done for the signatures that have ``hides`` set.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

from msgspec import structs

from envbuild.diagnosis.logs import tracebacks
from envbuild.diagnosis.logs.log_cleanup import drop_repeated_lines, restore_lines, strip_markup
from envbuild.diagnosis.logs.log_facts import FACT_KEYWORDS, FactCollector
from envbuild.diagnosis.logs.package_facts import list_package_keywords
from envbuild.diagnosis.logs.phrases import (
    Phrase,
    collect_words,
    compile_signature_pattern,
    strip_punctuation,
    to_lower_ascii,
)
from envbuild.diagnosis.logs.signatures import GUESS_RANKS, Signature, load_signatures, load_terms
from envbuild.diagnosis.logs.terms import Span, TokenizedText
from envbuild.matrix.causes import Cause
from envbuild.util.textfile import CHUNK_BYTES

# Longer than any phrase, so that a phrase which crosses the end of a chunk is still found.
_OVERLAP = 2000
_MAX_EVIDENCE_LENGTH = 500
# Limits the time spent on a phrase that keeps appearing in listed source code.
_MAX_MATCHES = 20
# Once a signature of one of these ranks has matched, no weaker one can change the cause.
_DEFINITE_RANKS = ("root", "error", "bug")
# The program went on after these messages, whatever error they quote.
_NON_FATAL_RANKS = ("warning", "harmless")
# The text that a signature with `hides` matches is overwritten with this letter, so that no other
# signature matches inside it.
_MASK = b"z"
# How far a message may extend beyond the phrase that matched it.
_MESSAGE_MARGIN = 120


class SignatureMatch(NamedTuple):
    """The first occurrence of a signature in a log."""

    signature: Signature
    sort_key: tuple[int, int, int]
    """Decides which of several matches of the same rank comes first.

    The match that is earliest in the log comes first. Of two that start at the same place, the
    longer comes first. Matches of the ranks ``guess`` and ``hint`` are instead in the order in
    which their signatures are defined.
    """
    line: str
    """The part of the log that matched, to show to the user as evidence."""


class _Window(NamedTuple):
    """A chunk of the log, with the end of the chunk before it and the start of the one after."""

    before: str
    chunk: str
    after: str


# In both types, the number is a signature's index in load_signatures().
_Phrases = list[tuple[int, Phrase]]
_Matches = dict[int, SignatureMatch]


def scan_text(text: str) -> list[SignatureMatch]:
    """Return the first match of each signature in a text that is already in memory."""
    return scan_log(split_into_chunks(text))


def split_into_chunks(text: str) -> Iterator[str]:
    """Yield a text in pieces of ``CHUNK_BYTES`` characters, as :func:`scan_log` expects."""
    for start in range(0, len(text), CHUNK_BYTES):
        yield text[start : start + CHUNK_BYTES]


def scan_log(chunks: Iterable[str], facts: FactCollector | None = None) -> list[SignatureMatch]:
    """Return the first match of each signature that occurs in a log.

    If a collector is given as ``facts``, the chunks that are likely to state versions or a GPU are
    also added to it.
    """
    signatures = load_signatures()
    unmatched: _Phrases = []
    for index, signature in enumerate(signatures):
        unmatched += [(index, phrase) for phrase in signature.expanded_phrases]
    all_masks = [(index, phrase) for index, phrase in unmatched if signatures[index].hides]
    matches: _Matches = {}
    unseen_keywords = {*FACT_KEYWORDS, *list_package_keywords()}

    for number, window in enumerate(_iterate_windows(chunks)):
        text = "".join(window)
        words = collect_words(to_lower_ascii(text))
        is_first_or_last = not (window.before and window.after)
        if is_first_or_last:
            # No filtering by words here, so a phrase is found even if a line break splits a word.
            masks = all_masks
            new_matches = _match_phrases(window, number, unmatched, masks)
        else:
            masks = _filter_by_words(all_masks, words)
            phrases = _filter_by_words(unmatched, words)
            new_matches = _match_middle_chunk(window, number, phrases, masks)

        if is_first_or_last or new_matches:
            new_matches |= _match_patterns(window, number, masks, matches | new_matches)
            matches |= new_matches
            unmatched = [(index, phrase) for index, phrase in unmatched if index not in new_matches]
        if facts is not None and (is_first_or_last or new_matches or unseen_keywords & words):
            facts.packages.add_messages(text)
            facts.add_text(drop_repeated_lines(restore_lines(text)))
            unseen_keywords -= words
    return list(matches.values())


def _iterate_windows(chunks: Iterable[str]) -> Iterator[_Window]:
    """Yield each chunk, cleaned of markup, with some of the text before it and after it.

    ``before`` is empty only for the first chunk, and ``after`` only for the last.
    """
    before = ""
    plain_chunks = filter(None, strip_markup(chunks))
    for chunk, next_chunk in pairwise(chain(plain_chunks, [""])):
        after = next_chunk
        if len(next_chunk) > _OVERLAP:
            # Cut between words, so that no version loses its last digits.
            after = next_chunk[:_OVERLAP].rpartition(" ")[0] or next_chunk[:1]
        yield _Window(before, chunk, after)
        before = chunk[-_OVERLAP:].split(" ", 1)[-1] or " "


def _filter_by_words(phrases: _Phrases, words: set[bytes]) -> _Phrases:
    return [(index, phrase) for index, phrase in phrases if phrase.words <= words]


def _match_middle_chunk(
    window: _Window, number: int, phrases: _Phrases, masks: _Phrases
) -> _Matches:
    """Search for phrases in a chunk that is neither the first nor the last.

    ``number`` is the chunk's position in the log, and ``masks`` are the phrases to overwrite before
    searching. To save time, a copy without repeated lines is searched first, and the full chunk is
    searched only if that copy has a match.
    """
    if not phrases:
        return {}
    shortened = window._replace(chunk=drop_repeated_lines(window.chunk))
    if not _match_phrases(shortened, number, phrases, masks):
        return {}
    return _match_phrases(window, number, phrases, masks)


def _match_phrases(window: _Window, number: int, phrases: _Phrases, masks: _Phrases) -> _Matches:
    window = _Window(*map(restore_lines, window))
    stripped = strip_punctuation(to_lower_ascii("".join(window)))
    patterns = [(index, phrase.pattern) for index, phrase in phrases if phrase.may_match(stripped)]
    if not patterns:
        return {}
    return _search_window(window, number, patterns, masks)


def _match_patterns(window: _Window, number: int, masks: _Phrases, earlier: _Matches) -> _Matches:
    """Search a window with the signatures' slower ``patterns`` and ``together`` rules.

    ``earlier`` has the matches found so far. Their signatures are skipped. If one of them is a
    definite error, the signatures that are too weak to change the diagnosis are skipped too.
    """
    has_definite_match = any(match.signature.rank in _DEFINITE_RANKS for match in earlier.values())
    patterns: list[tuple[int, re.Pattern[bytes]]] = []
    rules: list[tuple[int, str]] = []
    for index, signature in enumerate(load_signatures()):
        if index in earlier:
            continue
        if has_definite_match and signature.rank not in (*_DEFINITE_RANKS, "clue", "remark"):
            continue
        patterns += [(index, compile_signature_pattern(text)) for text in signature.patterns]
        rules += [(index, rule) for rule in signature.together]

    # The words of a vague message must not trigger a guess at what that message means.
    masks = list(masks)
    for index, match in earlier.items():
        if match.signature.rank == "vague" and not match.signature.own_frame:
            masks += [(index, phrase) for phrase in match.signature.expanded_phrases]

    window = _Window(*(drop_repeated_lines(restore_lines(part)) for part in window))
    return _search_window(window, number, patterns, masks, rules)


def _search_window(
    window: _Window,
    number: int,
    patterns: list[tuple[int, re.Pattern[bytes]]],
    masks: _Phrases,
    rules: Sequence[tuple[int, str]] = (),
) -> _Matches:
    """Search a window for these patterns and rules, and return one match per signature found.

    A match counts only if it overlaps ``window.chunk`` and passes :func:`_is_valid_match`.
    ``number`` is the chunk's position in the log.
    """
    text = "".join(window)
    chunk_start = len(window.before)
    chunk_end = chunk_start + len(window.chunk)
    unmasked = to_lower_ascii(text)
    patterns = [
        (index, pattern) for index, pattern in patterns if pattern.search(unmasked, chunk_start)
    ]
    if not patterns and not rules:
        return {}

    signatures = load_signatures()
    warnings_masked, all_masked = _apply_masks(masks, unmasked)
    candidates: list[tuple[int, Iterator[Span]]] = []
    for index, pattern in patterns:
        # A signature with `hides` must be searched for in text where its own message is not masked.
        # If it is an error, the masks of warnings still apply to it.
        if not signatures[index].hides:
            searched = all_masked
        elif signatures[index].rank in _NON_FATAL_RANKS:
            searched = unmasked
        else:
            searched = warnings_masked
        candidates.append((index, map(re.Match.span, pattern.finditer(searched, chunk_start))))
    if rules:
        tokens = TokenizedText(_restore_case(all_masked, text), load_terms())
        for index, rule in rules:
            candidates.append((index, tokens.find_rule(rule, signatures[index].reach)))

    valid_spans: dict[int, list[Span]] = defaultdict(list)
    for index, spans in candidates:
        for start, end in islice(spans, _MAX_MATCHES):
            overlaps_chunk = chunk_start < end and start < chunk_end
            if overlaps_chunk and _is_valid_match(signatures[index], text, all_masked, start, end):
                valid_spans[index].append((start, end))
    return {index: _make_match(index, number, text, spans) for index, spans in valid_spans.items()}


def _apply_masks(masks: _Phrases, text: bytes) -> tuple[bytes, bytes]:
    """Overwrite the messages in ``masks`` with filler letters, so nothing matches inside them.

    Return two copies of the text. In the first, only the warnings and harmless messages among
    ``masks`` are overwritten. In the second, all of ``masks`` are.
    """
    signatures = load_signatures()
    stripped = strip_punctuation(text)
    warnings = []
    errors = []
    for index, phrase in masks:
        if not phrase.may_match(stripped):
            continue
        if signatures[index].rank in _NON_FATAL_RANKS:
            warnings.append(phrase)
        else:
            errors.append(phrase)
    warnings_masked = _mask_phrases(warnings, text)
    return warnings_masked, _mask_phrases(errors, warnings_masked)


def _mask_phrases(phrases: Sequence[Phrase], text: bytes) -> bytes:
    for phrase in phrases:
        text = phrase.pattern.sub(lambda match: _MASK * len(match[0]), text)
    return text


def _restore_case(masked: bytes, original: str) -> bytes:
    """Return ``original`` with the same parts overwritten as in ``masked``, its lower-case copy.

    The original letter case is needed to split camel-case names into words.
    """
    restored = bytearray(original.encode("ascii", "replace"))
    for mask in re.finditer(b"%s{4,}" % _MASK, masked):
        restored[mask.start() : mask.end()] = mask[0]
    return bytes(restored)


def _is_valid_match(signature: Signature, text: str, masked: bytes, start: int, end: int) -> bool:
    """Return whether a match counts, given the text around it.

    For example, a message does not count if it is only quoted in a listing of source code.
    """
    if signature.rank not in ("clue", "remark") and tracebacks.is_only_quoted(text, start):
        return False
    if signature.rank in (*GUESS_RANKS, "doubt") and tracebacks.is_in_warning(text, start, end):
        # Inside a warning, a weak match counts only if it is a guess that blames the environment,
        # and the warning is not one that envbuild already knows (a masked one).
        message = masked[max(start - _MESSAGE_MARGIN, 0) : end + _MESSAGE_MARGIN]
        is_known_warning = _MASK * 12 in message
        if is_known_warning or signature.rank != "guess":
            return False
        if signature.cause is Cause.NOT_ENVIRONMENT:
            return False
    if signature.plain_message and not tracebacks.is_about_program_input(text, start, end):
        return False
    return not signature.own_frame or tracebacks.is_raised_by_user(text, start, end)


def _make_match(index: int, number: int, text: str, spans: list[Span]) -> SignatureMatch:
    """Create the match for the signature at ``index``, from the places where it was found.

    ``spans`` are the start and end offsets of those places in ``text``, and ``number`` is the
    chunk's position in the log. An error or a guess gets a weaker rank if it occurs only inside
    warnings.
    """
    signature = load_signatures()[index]
    if signature.rank == "error":
        if all(tracebacks.is_in_python_warning(text, start) for start, _ in spans):
            signature = structs.replace(signature, rank="warning")
    elif signature.rank == "guess":
        error_spans = [span for span in spans if not tracebacks.is_in_warning(text, *span)]
        if error_spans:
            spans = error_spans
        else:
            candidates = (Cause.NONE, *signature.candidates)
            signature = structs.replace(signature, rank="hint", candidates=candidates)
    start, end = min(spans)
    # guesses.toml lists the most specific guess first. That order is better evidence than where
    # each guess occurs in the log.
    sort_key = (index, 0, 0) if signature.rank in GUESS_RANKS else (number, start, -end)
    return SignatureMatch(signature, sort_key, _extract_evidence(text, start, end))


def _extract_evidence(text: str, start: int, end: int) -> str:
    """Return the log lines from offset ``start`` to ``end``, to show to the user as evidence.

    If the lines are very long, return only the words around the match.
    """
    first = text.rfind("\n", 0, start) + 1
    last = text.find("\n", end)
    if last < 0:
        last = len(text)
    if last - first > _MAX_EVIDENCE_LENGTH:
        if start - first > 120:
            space = text.find(" ", start - 120, start)
            first = start if space < 0 else space + 1
        if last - end > 200:
            last = max(text.rfind(" ", end, end + 200), end)
    return " ".join(line.strip() for line in text[first:last].split("\n")).strip("*` ")
