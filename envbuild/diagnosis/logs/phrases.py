"""The language of signatures: a message's own words, whatever stands between them.

Letter case, punctuation and line breaks do not count. ``a|b`` is either word, ``*`` is the rest of
a word or a path, and ``...`` is a short stretch of anything. Each is bounded and is never tried
twice, so no phrase can make the time grow faster than the text.
"""

import re
import string
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

_LETTERS = string.ascii_lowercase.encode()
_TO_WORDS = bytes(byte if byte in _LETTERS else 32 for byte in bytes(range(256)).lower())
_PUNCTUATION = bytes(byte for byte in range(256) if not bytes([byte]).isalnum())
_GAPS = {b"...": rb"(?s:.{0,200}?)", b"*": rb"[^a-z0-9]{0,40}+[^ ]{0,80}?[^a-z0-9]{0,40}+"}
_GAP = re.compile(rb"(\.\.\.|\*)")


def folded(text: str) -> bytes:
    """In lower case, with one byte for each character, so that positions carry over."""
    return text.encode("ascii", "replace").lower()


def words_in(text: bytes) -> set[bytes]:
    return set(text.translate(_TO_WORDS).split())


def squeezed(text: bytes) -> bytes:
    """Only its letters and digits."""
    return text.translate(None, _PUNCTUATION)


class Phrase(NamedTuple):
    """One wording, with two cheap tests that spare most texts its pattern."""

    text: bytes
    words: frozenset[bytes]
    """Those that a text must hold, unless a line break split one."""
    runs: tuple[bytes, ...]
    """What the squeezed text must hold."""

    def is_possible(self, squeezed_text: bytes) -> bool:
        return all(map(squeezed_text.__contains__, self.runs))

    @property
    def pattern(self) -> re.Pattern[bytes]:
        return _compiled(self.text)


def wordings(phrase: str) -> Iterator[Phrase]:
    """A phrase for each choice among the alternatives."""
    for choice in product(*(word.split(b"|") for word in folded(phrase).split())):
        text = b" ".join(choice)
        whole = re.sub(rb"[a-z]*\*[a-z]*", b" ", text) if b"*" in text else text
        runs = tuple(map(squeezed, _GAP.split(text)[::2]))
        yield Phrase(text, frozenset(words_in(whole)), runs)


@cache
def loosened(pattern: str) -> re.Pattern[bytes]:
    """A signature's pattern, for folded text. A space is whatever wrapping leaves between words."""
    return re.compile(pattern.replace(" ", r"[\s>*`]{1,40}+").encode(), re.DOTALL)


@cache
def _compiled(text: bytes) -> re.Pattern[bytes]:
    pieces = _GAP.split(text)
    gaps = [b"", *pieces[1::2], b""]
    pattern = b""
    for before, piece, after in zip(gaps, pieces[::2], gaps[1:], strict=False):
        if words := re.findall(rb"[a-z0-9]+", piece):
            literal = _literal(words, starts=before != b"*", ends=after != b"*")
            pattern += b"(?>%s%s)" % (_GAPS[before], literal) if pattern else literal
    return re.compile(pattern)


def _literal(words: list[bytes], *, starts: bool, ends: bool) -> bytes:
    spelled = (rb"\n?".join(bytes([byte]) for byte in word) for word in words)
    pattern = rb"[^a-z0-9]{1,40}+".join(spelled)
    if starts:
        # After the first letter, which the search can then skip to.
        pattern = b"%s(?<!%s.)%s" % (pattern[:1], _kind(pattern[:1]), pattern[1:])
    return pattern + b"(?!%s)" % _kind(pattern[-1:]) if ends else pattern


def _kind(character: bytes) -> bytes:
    return b"[0-9]" if character.isdigit() else b"[a-z]"
