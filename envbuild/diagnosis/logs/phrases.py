"""Search a log for the ``phrases`` of a signature (an entry that describes a known error).

A phrase is the words of an error message. Letter case, punctuation and line breaks are ignored.
``a|b`` matches either word, ``*`` the rest of a word or a path, and ``...`` up to 200 characters.
Every wildcard is bounded and never backtracks, so matching takes time linear in the log's length.
"""

import re
import string
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

_LETTERS = string.ascii_lowercase.encode()
_KEEP_ONLY_LETTERS = bytes(
    byte if byte in _LETTERS else ord(" ") for byte in bytes(range(256)).lower()
)
_PUNCTUATION = bytes(byte for byte in range(256) if not bytes([byte]).isalnum())
_WILDCARD = re.compile(rb"(\.\.\.|\*)")
_WILDCARD_PATTERNS = {
    b"...": rb"(?s:.{0,200}?)",
    b"*": rb"[^a-z0-9]{0,40}+[^ ]{0,80}?[^a-z0-9]{0,40}+",
}


def to_lower_ascii(text: str) -> bytes:
    """Convert a text to lower-case ASCII bytes, with ``?`` for each non-ASCII character.

    Each character becomes one byte, so an offset in the result is also valid in the original text.
    """
    return text.encode("ascii", "replace").lower()


def collect_words(text: bytes) -> set[bytes]:
    """Return the set of words in a text, in lower case. Digits and punctuation separate words."""
    return set(text.translate(_KEEP_ONLY_LETTERS).split())


def strip_punctuation(text: bytes) -> bytes:
    """Return only the letters and digits of a text."""
    return text.translate(None, _PUNCTUATION)


class Phrase(NamedTuple):
    """One spelling of a phrase to search for, with its ``a|b`` alternatives already expanded.

    ``words`` and ``literals`` allow quick tests that rule out most texts before ``pattern`` is run.
    """

    text: bytes
    words: frozenset[bytes]
    """The words in the phrase that have no wildcard.

    A text that matches the phrase contains all of these words, unless a line break splits one of
    them.
    """
    literals: tuple[bytes, ...]
    """The parts of the phrase between its wildcards, with only letters and digits kept."""

    def may_match(self, stripped_text: bytes) -> bool:
        """Quickly test whether a text could contain the phrase. False means that it cannot.

        ``stripped_text`` must be in lower case, and the result of :func:`strip_punctuation`.
        """
        return all(map(stripped_text.__contains__, self.literals))

    @property
    def pattern(self) -> re.Pattern[bytes]:
        """The phrase as a regular expression, to be run on the result of :func:`to_lower_ascii`."""
        return _compile_phrase(self.text)


def expand_alternatives(phrase: str) -> Iterator[Phrase]:
    """Yield one phrase for each combination of the ``a|b`` alternatives."""
    alternatives = [word.split(b"|") for word in to_lower_ascii(phrase).split()]
    for combination in product(*alternatives):
        text = b" ".join(combination)
        whole_words = text
        if b"*" in text:
            whole_words = re.sub(rb"[a-z]*\*[a-z]*", b" ", text)
        literals = tuple(map(strip_punctuation, _WILDCARD.split(text)[::2]))
        yield Phrase(text, frozenset(collect_words(whole_words)), literals)


@cache
def compile_signature_pattern(pattern: str) -> re.Pattern[bytes]:
    """Compile a regular expression from a signature's ``patterns``.

    Each space in the expression matches any gap between words, including a line break and Markdown
    marks.
    """
    return re.compile(pattern.replace(" ", r"[\s>*`]{1,40}+").encode(), re.DOTALL)


@cache
def _compile_phrase(text: bytes) -> re.Pattern[bytes]:
    parts = _WILDCARD.split(text)
    wildcards = [b"", *parts[1::2], b""]
    pattern = b""
    for before, literal, after in zip(wildcards, parts[::2], wildcards[1:], strict=False):
        words = re.findall(rb"[a-z0-9]+", literal)
        if not words:
            continue
        words_pattern = _words_pattern(words, starts_word=before != b"*", ends_word=after != b"*")
        if pattern:
            # An atomic group, so that the wildcard is not tried again if the rest fails.
            pattern += b"(?>%s%s)" % (_WILDCARD_PATTERNS[before], words_pattern)
        else:
            pattern = words_pattern
    return re.compile(pattern)


def _words_pattern(words: list[bytes], *, starts_word: bool, ends_word: bool) -> bytes:
    """Return a regular expression for these words in order, allowing line breaks inside a word.

    If ``starts_word`` is True, the match may not start in the middle of a word. If ``ends_word`` is
    True, it may not end in the middle of one.
    """
    breakable_words = []
    for word in words:
        breakable_words.append(rb"\n?".join(bytes([byte]) for byte in word))
    pattern = rb"[^a-z0-9]{1,40}+".join(breakable_words)
    if starts_word:
        # The look-behind comes after the first letter, so that `re` can skip ahead to that letter.
        first, rest = pattern[:1], pattern[1:]
        pattern = b"%s(?<!%s.)%s" % (first, _character_class(first), rest)
    if ends_word:
        pattern += b"(?!%s)" % _character_class(pattern[-1:])
    return pattern


def _character_class(character: bytes) -> bytes:
    return b"[0-9]" if character.isdigit() else b"[a-z]"
