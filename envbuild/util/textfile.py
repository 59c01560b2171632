"""Read text files in any common encoding, and stored JSON documents."""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from envbuild.util.errors import BadInputError

MAX_TEXT_BYTES = 4 * 2**20
CHUNK_BYTES = 2**16

# The last encoding of each list is the fallback if none fits exactly.
_UNICODE_ENCODINGS = ("utf-32", "utf-16", "utf-16-le", "utf-16-be", "utf-8-sig", "utf-8")
# Only one code page is tried, since short texts do not show which was used. All agree on ASCII, and
# other characters occur mostly in comments.
_TEXT_ENCODINGS = (*_UNICODE_ENCODINGS, "cp1252")
# Invisible characters that come with text pasted from a web page or a chat.
_INVISIBLE = str.maketrans(
    "\u00a0\u2002\u2003\u2009\u202f\u3000\u2028", "      \n", "\u200b\u200e\u200f\u2060\ufeff"
)
# Characters that are rare in text. A tenth of random data decodes to them, in UTF-8 or UTF-16.
_UNPRINTABLE = re.compile(r"[\x01-\x06\x0e-\x19\x1c-\x1f\x7f\ue000-\uf8ff]")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES, *, typed: bool = True) -> str:
    """Return a file's text with ``\\n`` line ends, whichever encoding it was saved in.

    Raise ``BadInputError`` if the file is larger than ``limit`` bytes, or is not text.

    ``typed`` means that a person wrote the file. Invisible characters that come with pasted text,
    such as zero-width spaces, are then removed too.
    """
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}.") from error
    return decode_text(content, str(path), limit, typed=typed)


def decode_text(
    content: bytes, where: str, limit: int = MAX_TEXT_BYTES, *, typed: bool = True
) -> str:
    """Decode bytes as :func:`read_text` does. ``where`` names their origin in error messages."""
    if len(content) > limit:
        raise BadInputError(f"{where} is larger than the limit of {limit >> 20} MiB.")
    text = content.decode(_detect_encoding(content, _TEXT_ENCODINGS), "replace")
    if "\0\0" in text or _is_binary(text):
        raise BadInputError(f"{where} is not a text file.", "Save it as UTF-8.")
    text = _strip_nul_characters(text)
    # Old Windows programs end a file with Ctrl-Z.
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    return text.translate(_INVISIBLE) if typed else text.removeprefix("\ufeff")


def stream_text(file: BinaryIO, where: str) -> Iterator[str]:
    """Yield the text of a log of any length, in chunks. Invalid bytes are replaced.

    Raise ``BadInputError`` if the log is empty or is not text. ``where`` names the log in that
    error.
    """
    content = file.read(CHUNK_BYTES)
    decoder = codecs.getincrementaldecoder(_detect_encoding(content, _UNICODE_ENCODINGS))("replace")
    is_blank = True
    while content:
        text = _strip_nul_characters(decoder.decode(content))
        if is_blank and _is_binary(text):
            raise BadInputError(f"{where} is not a text file.", "If it is compressed, unpack it.")
        is_blank = is_blank and not text.strip()
        yield text
        content = file.read(CHUNK_BYTES)
    if is_blank:
        raise BadInputError(f"{where} holds no text.", "Errors go to standard error: add 2>&1.")


def decode_versioned_json(text: str | bytes, where: str, kind: str, newest: int) -> object:
    """Decode a stored JSON document, or raise ``BadInputError`` if its schema is too new.

    ``newest`` is the highest ``schema`` number that envbuild can read. ``where`` names the file in
    the error message, and ``kind`` names its format, such as "bundle". Invalid JSON raises
    msgspec's own error.
    """
    document = msgspec.json.decode(text)
    schema = document.get("schema") if isinstance(document, dict) else None
    if type(schema) is int and schema > newest:
        raise BadInputError(
            f"{where} is in {kind} format {schema}, and this envbuild reads up to {newest}.",
            "Upgrade envbuild.",
        )
    return document


def _detect_encoding(content: bytes, candidates: Sequence[str]) -> str:
    # Imported late, so that a command that reads no file starts faster.
    import chardet

    detected = chardet.detect(
        content,
        include_encodings=candidates,
        no_match_encoding=candidates[-1],
        max_bytes=len(content) + 1,
        compat_names=False,
    )
    return detected["encoding"] or "utf-8"


def _strip_nul_characters(text: str) -> str:
    """Remove NUL characters.

    A rotated log can start with them, and PowerShell's ``>>`` writes one after each letter.
    """
    return text.replace("\0", "")


def _is_binary(text: str) -> bool:
    return len(_UNPRINTABLE.findall(text)) * 30 > len(text)
