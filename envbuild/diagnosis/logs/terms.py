"""Match a signature's ``together`` rules, which recognise an error by words near each other.

These rules catch errors whose exact wording envbuild does not know.

A term is a named list of wordings, such as all the ways to say "too old". The rule
``driver + old - compiler`` matches where the first two terms are near each other, in either order,
and the third is not. Distance is counted in words, so line wrapping makes no difference.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

_WORD_START = rb"(?<![^\s\"'(\[=])"
# The start of another message: a log line's prefix, a traceback frame, a table cell, a form field.
_MESSAGE_BREAK = (
    rb"%s[^\s\"'(\[]{1,300}?\.(?:py[cx]?\b(?:\", line [0-9]{1,6},\sin\s\w{1,60})?"
    rb"|(?:cc|cpp|go|h):[0-9]{1,6}(?=[]\s]))"
    rb"|(?<!\S)\|(?!\|)|[-=#]{3,200}+|Traceback|Collecting\senvironment|nvcc:\sNVIDIA|NVIDIA-SMI\s[0-9]"
    rb"|(?<!\w)\w{1,12}(?:\sruntime|\sdriver)?\s[Vv]ersion\s?(?:\([^()]{1,40}\))?:"
    rb"(?:\snot\sinstalled)?|Loaded\scuDNN\sversion"
    rb"|(?<![\w.])(?=[\w.]{1,100}[a-z](?:Error|Exception|Warning):)" % _WORD_START
)
# Folders, URLs and version reports say where an error was raised, not what is wrong.
_IGNORED = (
    rb"%s(?!/dev/)(?:[^\s\"'(\[/\\]{0,80}+[/\\]){2,30}+|https?://\S{1,300}"
    rb"|compiler\sdriver|Could\snot\scollect" % _WORD_START
)
# A camel-case name is split into its long words, but cuDNN and PyTorch stay whole.
_WORD = rb"[A-Za-z0-9]{1,200}?(?:(?<=[a-z]{4})(?=[A-Z][a-z]{4})|(?![A-Za-z0-9]))(?:\+\+|'t)?"
_TOKEN = re.compile(rb"(?P<message_break>%s)|%s|(?P<word>%s)" % (_MESSAGE_BREAK, _IGNORED, _WORD))
_NEGATIONS = (b"cannot", b"unable", b"cant", b"couldnt", b"doesnt", b"isnt", b"wasnt")
# A message break counts as this many words, so that no rule reaches across one.
_BREAK_DISTANCE = 1000
_RULE_TERM = re.compile(r"(?:^| ([+-]) )(\S+)")

Span = tuple[int, int]
"""The start and end offsets of a match."""


class RuleTerm(NamedTuple):
    """One term of a rule, such as ``old`` in ``driver + old - compiler``."""

    name: str
    is_required: bool
    """True if the term must occur for the rule to match, and False if it must not occur."""


class _TermMatch(NamedTuple):
    """The position of one occurrence of a term in a log.

    ``first_word`` and ``last_word`` count words from the start of the text, and are used to measure
    the distance between terms. ``start`` and ``end`` are offsets in characters.
    """

    first_word: int
    last_word: int
    start: int
    end: int


def parse_rule(rule: str) -> list[RuleTerm]:
    """Return the terms of a rule such as ``driver + old - compiler``."""
    return [RuleTerm(name, sign != "-") for sign, name in _RULE_TERM.findall(rule)]


class TokenizedText:
    """A text that is split into words once, so that many rules can be matched against it."""

    def __init__(self, text: bytes, terms: Mapping[str, Sequence[str]]) -> None:
        self._terms = terms
        self._matches_by_term: dict[str, list[_TermMatch]] = {}
        # The words in lower case, each after a space, with "|" for a message break.
        self._normalized = bytearray()
        # For each word: its offset in the normalized text, and its number and original span.
        self._offsets: list[int] = []
        self._words: list[tuple[int, Span]] = []
        word_number = 0
        for token in _TOKEN.finditer(text):
            if token.lastgroup == "message_break":
                word_number += _BREAK_DISTANCE
                self._normalized += b" |"
            elif token.lastgroup == "word":
                word_number += 1
                word = token[0].lower()
                if word.endswith(b"'t") or word in _NEGATIONS:
                    word = b"not"
                self._words.append((word_number, token.span()))
                self._offsets.append(len(self._normalized))
                self._normalized += b" " + word

    def find_rule(self, rule: str, reach: int) -> Iterator[Span]:
        """Yield the start and end offsets of each place where a rule matches.

        A rule such as ``driver + old - compiler`` matches where its first term occurs, provided
        that every term after a ``+``, and no term after a ``-``, occurs within ``reach`` words of
        that place.
        """
        subject, *others = parse_rule(rule)
        for subject_match in self._find_term(subject.name):
            matches = [subject_match]
            for term in others:
                nearby = self._find_nearby(term.name, subject_match, reach)
                if term.is_required != (nearby is not None):
                    break
                if nearby:
                    matches.append(nearby)
            else:
                yield min(match.start for match in matches), max(match.end for match in matches)

    def _find_nearby(self, name: str, subject: _TermMatch, reach: int) -> _TermMatch | None:
        matches = self._find_term(name)
        index = bisect_left(matches, subject.first_word - reach, key=lambda match: match.last_word)
        if index < len(matches) and matches[index].first_word <= subject.last_word + reach:
            return matches[index]
        return None

    def _find_term(self, name: str) -> list[_TermMatch]:
        if name in self._matches_by_term:
            return self._matches_by_term[name]
        matches = []
        for match in _compile_term(tuple(self._terms[name])).finditer(self._normalized):
            first_word, (start, _) = self._words[bisect_left(self._offsets, match.start())]
            last_word, (_, end) = self._words[bisect_left(self._offsets, match.end()) - 1]
            matches.append(_TermMatch(first_word, last_word, start, end))
        self._matches_by_term[name] = matches
        return matches


@cache
def _compile_term(wordings: tuple[str, ...]) -> re.Pattern[bytes]:
    """Compile all the wordings of a term into one regular expression.

    The expression is for text in which every word is in lower case and follows one space. In a
    wording, ``a|b`` matches either word, ``*`` matches the rest of a word, ``#`` matches digits,
    and a final ``?`` makes a word optional.
    """
    alternatives = []
    for wording in wordings:
        pattern = ""
        for word in wording.split():
            choices = word.removesuffix("?").replace("+", r"\+")
            choices = choices.replace("*", "[a-z0-9]{0,60}").replace("#", "[0-9]{1,12}")
            if word.endswith("?"):
                pattern += f"(?: (?:{choices}))?"
            else:
                pattern += f" (?:{choices})"
        alternatives.append(pattern.removeprefix(" "))
    return re.compile(f" (?:{'|'.join(alternatives)})(?![^ ])".encode())
