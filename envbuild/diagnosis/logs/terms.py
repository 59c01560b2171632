"""Errors in wordings that nobody listed: a subject and a complaint, close together, in any order.

A term is a named list of wordings, such as all the ways to say "too old". A rule such as
``driver + old - compiler`` holds where the first two are near each other and the third is not.
Distance is counted in words, and line breaks are none, so that wrapping makes no difference.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

_AT_START = rb"(?<![^\s\"'(\[=])"
# What starts another message: a log's head, a traceback's frame, a table's cell, a form's field.
_BREAK = (
    rb"%s[^\s\"'(\[]{1,300}?\.(?:py[cx]?\b(?:\", line [0-9]{1,6},\sin\s\w{1,60})?"
    rb"|(?:cc|cpp|go|h):[0-9]{1,6}(?=[]\s]))"
    rb"|(?<!\S)\|(?!\|)|[-=#]{3,200}+|Traceback|Collecting\senvironment|nvcc:\sNVIDIA|NVIDIA-SMI\s[0-9]"
    rb"|(?<!\w)\w{1,12}(?:\sruntime|\sdriver)?\s[Vv]ersion\s?(?:\([^()]{1,40}\))?:"
    rb"(?:\snot\sinstalled)?|Loaded\scuDNN\sversion"
    rb"|(?<![\w.])(?=[\w.]{1,100}[a-z](?:Error|Exception|Warning):)" % _AT_START
)
# These say where an error was raised or what is installed, not what is wrong.
_PASSED_OVER = (
    rb"%s(?!/dev/)(?:[^\s\"'(\[/\\]{0,80}+[/\\]){2,30}+|https?://\S{1,300}"
    rb"|compiler\sdriver|Could\snot\scollect" % _AT_START
)
# The long words of a camel-case name count singly. cuDNN and PyTorch stay whole.
_WORD = rb"[A-Za-z0-9]{1,200}?(?:(?<=[a-z]{4})(?=[A-Z][a-z]{4})|(?![A-Za-z0-9]))(?:\+\+|'t)?"
_TOKEN = re.compile(rb"(?P<apart>%s)|%s|(?P<word>%s)" % (_BREAK, _PASSED_OVER, _WORD))
_NEGATIONS = (b"cannot", b"unable", b"cant", b"couldnt", b"doesnt", b"isnt", b"wasnt")
_FAR = 1000
_SIGNS = re.compile(r"(?:^| ([+-]) )(\S+)")
_Span = tuple[int, int]


class _Place(NamedTuple):
    first: int
    last: int
    """Counted in words, with many more for each break."""
    start: int
    end: int


def named_in(rule: str) -> list[tuple[bool, str]]:
    """Each term, and whether it must be there."""
    return [(sign != "-", name) for sign, name in _SIGNS.findall(rule)]


class Words:
    """A text, as the words that terms are looked for in."""

    def __init__(self, text: bytes, terms: Mapping[str, Sequence[str]]) -> None:
        self._terms = terms
        self._found: dict[str, list[_Place]] = {}
        self._words: list[tuple[int, _Span]] = []
        self._starts: list[int] = []
        self._text = bytearray()
        count = 0
        for hit in _TOKEN.finditer(text):
            if hit.lastgroup == "apart":
                count += _FAR
                self._text += b" |"
            elif hit.lastgroup == "word":
                count, word = count + 1, hit[0].lower()
                self._words.append((count, hit.span()))
                self._starts.append(len(self._text))
                self._text += b" not" if word.endswith(b"'t") or word in _NEGATIONS else b" " + word

    def together(self, rule: str, reach: int) -> Iterator[_Span]:
        """The stretches of the text where every other term is within ``reach`` of the first."""
        (_, subject), *others = named_in(rule)
        for place in self._places(subject):
            near = [(wanted, self._near(name, place, reach)) for wanted, name in others]
            if all(wanted == bool(other) for wanted, other in near):
                all_of = [place, *(other for _, other in near if other)]
                yield min(each.start for each in all_of), max(each.end for each in all_of)

    def _near(self, name: str, place: _Place, reach: int) -> _Place | None:
        places = self._places(name)
        index = bisect_left(places, place.first - reach, key=lambda other: other.last)
        is_near = index < len(places) and places[index].first <= place.last + reach
        return places[index] if is_near else None

    def _places(self, name: str) -> list[_Place]:
        if name not in self._found:
            hits = _compiled(tuple(self._terms[name])).finditer(self._text)
            self._found[name] = [self._place(*hit.span()) for hit in hits]
        return self._found[name]

    def _place(self, start: int, end: int) -> _Place:
        first, (begins, _) = self._words[bisect_left(self._starts, start)]
        last, (_, ends) = self._words[bisect_left(self._starts, end) - 1]
        return _Place(first, last, begins, ends)


@cache
def _compiled(wordings: tuple[str, ...]) -> re.Pattern[bytes]:
    """In a wording, ``a|b`` is either word, ``*`` its rest, ``#`` digits and ``?`` optional."""

    def word(choices: str) -> str:
        pattern = choices.removesuffix("?").replace("+", r"\+")
        pattern = pattern.replace("*", "[a-z0-9]{0,60}").replace("#", "[0-9]{1,12}")
        return f"(?: (?:{pattern}))?" if choices.endswith("?") else f" (?:{pattern})"

    each = ("".join(map(word, wording.split())).removeprefix(" ") for wording in wordings)
    return re.compile(f" (?:{'|'.join(each)})(?![^ ])".encode())
