"""Taking off what a terminal, a mail client, a web page or a CI system put around a log."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

from envbuild.util.textfile import PIECE

_JSON = re.compile(r'\s{0,99}(?:\[\s{0,99})?\{\s{0,99}"')
_JSON_ESCAPE = re.compile(r'\\(?:u[0-9a-fA-F]{4}|["\\/nrt])')
# Between the strings of a notebook's list of lines.
_JSON_JOINT = re.compile(r'",\s{0,40}"')
_ESCAPED = {"n": "\n", "r": "\n", "t": " "}
_BLOCKS = "br|p|div|pre|li|tr|h[1-6]|blockquote"
_INLINE = "a|b|i|u|em|tt|code|span|font|strong|td|th|samp|kbd|wbr|html|body|details|summary"
_ATTRIBUTES = r"(?: [^<>]{0,500})?/?>"
# Each starts with a fixed character, so a text without it is passed over at the speed of a search.
_MARKUP = tuple(
    (start, re.compile(pattern), replacement)
    for start, pattern, replacement in (
        ("\r", r"\r\n?", "\n"),
        ("\x1b", r"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\(B)", ""),
        # Colours whose escape character was lost or spelled out.
        ("[", r"\[[0-9]{1,2}(?:;[0-9]{1,3}){0,9}m(?!s\b|in\b)", ""),
        ("\\", r"\\(?:x1b|033|u001b)", ""),
        # A message inside another's repr. In a Windows path, \nn and \numpy break no line.
        ("\\", r"\\(?:r\\)?n(?![a-z])|\\n(?=nv|ptxas)", "\n"),
        ("<", rf"</?(?i:{_BLOCKS}){_ATTRIBUTES}", "\n"),
        ("<", rf"</?(?i:{_INLINE}){_ATTRIBUTES}", ""),
        ("=\n", r"=\n(?<=[^=\n]{70}=\n)", ""),  # quoted-printable mail
    )
)
_ENTITY = re.compile(r"&#?\w{2,6};")
_TYPOGRAPHY = (
    ("[\u200b\ufeff\xad]", ""),
    ("[\xa0\u202f\u3000]", " "),
    ("[\u2018\u2019]", "'"),
    ("[\u201c\u201d]", '"'),
    ("[\u2010\u2011\u2013\u2212]", "-"),
    ("\uff1a", ":"),
)
_TIME = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]{1,9})?"
_PREFIX = re.compile(
    r"\n(?:[ \t]{0,40}+(?:"
    r">"
    rf"|\[?(?:[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}[T ])?{_TIME}(?:Z|[+-][0-9:]{{4,5}})?\]?"
    r"(?: std(?:out|err) [FP])?(?= |\n)"  # CI, Kubernetes
    rf"|[A-Z][a-z]{{2}} [ 0-9]?[0-9] {_TIME} \S{{1,64}} \S{{1,64}}:"  # the journal
    r"|\[(?:rank|default) ?[0-9]{1,5}\]:?|\[[0-9]{1,3},[0-9]{1,5}\]<std(?:out|err)>:"
    r"|[0-9]{1,4}:(?= )"  # srun --label
    r"|\(\w{1,40}(?: \w{1,20})? pid=[0-9]{1,8}[^()\n]{0,60}\)"  # Ray, vLLM
    rf"|(?:ERROR|WARNING|INFO) [0-9]{{2}}-[0-9]{{2}} {_TIME} \[?[\w./]{{1,60}}:[0-9]{{1,5}}\]"
    r"|[\w.-]{1,60}[-_][0-9]{1,3} {1,20}\|"  # Compose
    r"|#[0-9]{1,3} [0-9]{1,5}\.[0-9]{1,3}(?= )"  # BuildKit
    r"|##\[\w{1,9}\]"
    r")){1,8}+ ?"
)
_TERMINAL_WIDTHS = (79, 80, 119, 120)
_NO_DIGITS = str.maketrans("", "", "0123456789")
_REPEATS = 20


def plain_pieces(pieces: Iterable[str]) -> Iterator[str]:
    """The text without markup, in pieces that end with a line, or in an endless one with a word."""
    is_json = None
    for piece in _realigned(pieces):
        is_json = bool(_JSON.match(piece)) if is_json is None else is_json
        yield _without_markup(_from_json(piece) if is_json else piece)


def lines_of(text: str) -> str:
    """The lines as the program wrote them: less their prefixes, and with cut words mended."""
    return _mended(_PREFIX.sub("\n", "\n" + text)[1:])


def flattened(text: str) -> str:
    """On one line with single spaces, so that wrapping makes no difference."""
    # Markdown's escapes. Before an underscore, a backslash may as well end a Windows folder.
    escaped = r"-+.*()\[\]#|" + ("" if re.search(r"\\[A-Za-z]", text) else "_")
    text = re.sub(rf"\\(?=[{escaped}])|[*`]", "", text)
    text = re.sub(r"-\n(?<=\w-\n)(?=\w)", "-", text)
    return " ".join(word for word in text.split() if word.strip(">"))


def without_repeats(text: str) -> str:
    """Of lines that differ only in their numbers, such as a training's steps, the first few."""
    seen = Counter[str]()
    kept = []
    for line, shape in zip(text.split("\n"), text.translate(_NO_DIGITS).split("\n"), strict=True):
        seen[shape] += 1
        if seen[shape] <= _REPEATS:
            kept.append(line)
    return "\n".join(kept)


def _realigned(pieces: Iterable[str]) -> Iterator[str]:
    held = ""
    for piece in pieces:
        held += piece
        if len(held) >= PIECE:
            ends = (held.rfind(end, PIECE // 2) + 1 for end in "\n\r ")
            cut = next(filter(None, ends), len(held))
            yield held[:cut]
            held = held[cut:]
    if held:
        yield held


def _from_json(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        if escape[0][1] != "u":
            return _ESCAPED.get(escape[0][1], escape[0][1])
        # Half of a pair cannot be printed, and no signature holds an emoji.
        return "?" if 0xD800 <= (code := int(escape[0][2:], 16)) < 0xE000 else chr(code)

    return _JSON_ESCAPE.sub(character, _JSON_JOINT.sub("\n", text)).replace("\n\n", "\n")


def _without_markup(text: str) -> str:
    for start, pattern, replacement in _MARKUP:
        if start in text:
            text = pattern.sub(replacement, text)
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if not text.isascii():
        for characters, replacement in _TYPOGRAPHY:
            text = re.sub(characters, replacement, text)
    return text


def _mended(text: str) -> str:
    """A console cuts every line at its width, and a mail client a word that is longer than that."""
    lines = text.split("\n")
    lengths = list(map(len, lines))
    width = max(lengths)
    if not 40 <= width <= 120:
        return text
    nearly = sum(width - 10 < length < width for length in lengths)
    by_console = width in _TERMINAL_WIDTHS and lengths.count(width) > 2 * nearly + 1
    mended = []
    for line, following in pairwise([*lines, ""]):
        word = line.rpartition(" ")[2] + following.partition(" ")[0]
        is_cut = len(line) == width and line[-1] not in "|+" and (by_console or len(word) > width)
        mended.append(line if is_cut else line + "\n")
    return "".join(mended).removesuffix("\n")
