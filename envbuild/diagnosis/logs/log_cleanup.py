"""Remove what a terminal, a mail client, a web page or a CI system has added to a log."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

from envbuild.util.textfile import CHUNK_BYTES

_JSON_START = re.compile(r'\s{0,99}(?:\[\s{0,99})?\{\s{0,99}"')
_JSON_ESCAPE = re.compile(r'\\(?:u[0-9a-fA-F]{4}|["\\/nrt])')
# A notebook stores its output as a list of strings, one for each line.
_JSON_LINE_SEPARATOR = re.compile(r'",\s{0,40}"')
_ESCAPED_WHITESPACE = {"n": "\n", "r": "\n", "t": " "}
_BLOCK_TAGS = "br|p|div|pre|li|tr|h[1-6]|blockquote"
_INLINE_TAGS = "a|b|i|u|em|tt|code|span|font|strong|td|th|samp|kbd|wbr|html|body|details|summary"
_ATTRIBUTES = r"(?: [^<>]{0,500})?/?>"
# Each pattern has a fixed start. A text without it is skipped after one fast substring search.
_MARKUP = tuple(
    (start, re.compile(pattern), replacement)
    for start, pattern, replacement in (
        ("\r", r"\r\n?", "\n"),
        ("\x1b", r"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\(B)", ""),
        # Colours whose escape character was lost or spelled out.
        ("[", r"\[[0-9]{1,2}(?:;[0-9]{1,3}){0,9}m(?!s\b|in\b)", ""),
        ("\\", r"\\(?:x1b|033|u001b)", ""),
        # A line break inside a repr(). In a Windows path, \nn and \numpy are not line breaks.
        ("\\", r"\\(?:r\\)?n(?![a-z])|\\n(?=nv|ptxas)", "\n"),
        ("<", rf"</?(?i:{_BLOCK_TAGS}){_ATTRIBUTES}", "\n"),
        ("<", rf"</?(?i:{_INLINE_TAGS}){_ATTRIBUTES}", ""),
        ("=\n", r"=\n(?<=[^=\n]{70}=\n)", ""),  # quoted-printable mail
    )
)
_HTML_ENTITY = re.compile(r"&#?\w{2,6};")
_TYPOGRAPHY = (
    ("[\u200b\ufeff\xad]", ""),
    ("[\xa0\u202f\u3000]", " "),
    ("[\u2018\u2019]", "'"),
    ("[\u201c\u201d]", '"'),
    ("[\u2010\u2011\u2013\u2212]", "-"),
    ("\uff1a", ":"),
)
_TIME = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]{1,9})?"
_LINE_PREFIX = re.compile(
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
_MAX_REPEATS = 20


def strip_markup(chunks: Iterable[str]) -> Iterator[str]:
    """Yield a log's text, chunk by chunk, without JSON escapes, HTML or colour codes.

    The chunk boundaries are moved so that, if possible, each chunk ends at a line break, or else at
    a space.
    """
    is_json = None
    for chunk in _realign_chunks(chunks):
        if is_json is None:
            is_json = bool(_JSON_START.match(chunk))
        if is_json:
            chunk = _JSON_LINE_SEPARATOR.sub("\n", chunk)
            chunk = _JSON_ESCAPE.sub(_decode_json_escape, chunk).replace("\n\n", "\n")
        for start, pattern, replacement in _MARKUP:
            if start in chunk:
                chunk = pattern.sub(replacement, chunk)
        chunk = _HTML_ENTITY.sub(lambda entity: html.unescape(entity[0]), chunk)
        if not chunk.isascii():
            for characters, replacement in _TYPOGRAPHY:
                chunk = re.sub(characters, replacement, chunk)
        yield chunk


def restore_lines(text: str) -> str:
    """Remove line prefixes such as timestamps, and rejoin lines that were cut inside a word."""
    without_prefixes = _LINE_PREFIX.sub("\n", "\n" + text)[1:]
    return _join_cut_lines(without_prefixes)


def flatten_text(text: str) -> str:
    """Join a text into one line with single spaces, and remove Markdown marks such as ``*``.

    The result is the same wherever the original lines were wrapped.
    """
    markdown_escapes = r"-+.*()\[\]#|"
    # In a text with Windows paths, a backslash before an underscore may end a folder's name.
    if not re.search(r"\\[A-Za-z]", text):
        markdown_escapes += "_"
    text = re.sub(rf"\\(?=[{markdown_escapes}])|[*`]", "", text)
    text = re.sub(r"-\n(?<=\w-\n)(?=\w)", "-", text)
    return " ".join(word for word in text.split() if word.strip(">"))


def drop_repeated_lines(text: str) -> str:
    """Shorten a log by keeping only the first 20 of any lines that differ only in their digits.

    Such lines are typically progress reports, such as one for each training step.
    """
    counts = Counter[str]()
    kept_lines = []
    shapes = text.translate(_NO_DIGITS).split("\n")
    for line, shape in zip(text.split("\n"), shapes, strict=True):
        counts[shape] += 1
        if counts[shape] <= _MAX_REPEATS:
            kept_lines.append(line)
    return "\n".join(kept_lines)


def _realign_chunks(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the same text in chunks that end at a line break, or else at a space."""
    buffer = ""
    for chunk in chunks:
        buffer += chunk
        if len(buffer) < CHUNK_BYTES:
            continue
        cut = len(buffer)
        for separator in "\n\r ":
            position = buffer.rfind(separator, CHUNK_BYTES // 2)
            if position >= 0:
                cut = position + 1
                break
        yield buffer[:cut]
        buffer = buffer[cut:]
    if buffer:
        yield buffer


def _decode_json_escape(escape: re.Match[str]) -> str:
    letter = escape[0][1]
    if letter != "u":
        return _ESCAPED_WHITESPACE.get(letter, letter)
    code = int(escape[0][2:], 16)
    # Half of a surrogate pair cannot be printed, and no signature contains an emoji.
    return "?" if 0xD800 <= code < 0xE000 else chr(code)


def _join_cut_lines(text: str) -> str:
    """Rejoin the lines that a console or a mail client has wrapped in the middle of a word.

    A console wraps every long line at exactly its width, even inside a word. A mail client wraps at
    spaces, and splits a word only if the word is longer than a whole line.
    """
    lines = text.split("\n")
    lengths = list(map(len, lines))
    width = max(lengths)
    if not 40 <= width <= 120:
        return text
    # Wrapping at spaces leaves many lines just short of the width, and a console leaves few.
    nearly_full = sum(width - 10 < length < width for length in lengths)
    cut_by_console = width in _TERMINAL_WIDTHS and lengths.count(width) > 2 * nearly_full + 1
    joined = []
    for line, next_line in pairwise([*lines, ""]):
        word_at_break = line.rpartition(" ")[2] + next_line.partition(" ")[0]
        # A table's border also fills the width.
        is_full = len(line) == width and line[-1] not in "|+"
        is_cut = is_full and (cut_by_console or len(word_at_break) > width)
        joined.append(line if is_cut else line + "\n")
    return "".join(joined).removesuffix("\n")
