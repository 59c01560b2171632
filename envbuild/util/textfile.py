"""Reading text files as people really save them."""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from envbuild.util.errors import BadInputError

MAX_BYTES = 4 * 2**20
PIECE = 2**16

# The last of each list is taken where none fits exactly.
_UNICODE = ("utf-32", "utf-16", "utf-16-le", "utf-16-be", "utf-8-sig", "utf-8")
# A few bytes cannot tell one code page from another. They all agree on ASCII, and other
# characters occur mostly in comments.
_UNICODE_OR_WINDOWS = (*_UNICODE, "cp1252")
# What arrives with text pasted from a web page or a chat, and cannot be seen in an editor.
_INVISIBLE = str.maketrans(
    "\u00a0\u2002\u2003\u2009\u202f\u3000\u2028", "      \n", "\u200b\u200e\u200f\u2060\ufeff"
)
# Characters that logs hardly hold. They are a tenth of random bytes, in UTF-8 as in UTF-16.
_UNPRINTED = re.compile(r"[\x01-\x06\x0e-\x19\x1c-\x1f\x7f\ue000-\uf8ff]")


def read_text(path: Path, limit: int = MAX_BYTES, *, typed: bool = True) -> str:
    """The file's text with ``\\n`` line ends, whichever encoding it was saved in.

    What a person has ``typed`` also loses the characters that an editor does not show.
    """
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}.") from error
    return text_of(content, str(path), limit, typed=typed)


def text_of(content: bytes, where: str, limit: int = MAX_BYTES, *, typed: bool = True) -> str:
    """As :func:`read_text`, for bytes from elsewhere. Errors call them ``where``."""
    if len(content) > limit:
        raise BadInputError(f"{where} is larger than the limit of {limit >> 20} MiB.")
    text = content.decode(_detect_encoding(content, _UNICODE_OR_WINDOWS), "replace")
    if "\0\0" in text or _is_binary(text):
        raise BadInputError(f"{where} is not a text file.", "Save it as UTF-8.")
    text = _without_zeros(text)
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    return text.translate(_INVISIBLE) if typed else text.removeprefix("\ufeff")


def stream_text(file: BinaryIO, where: str) -> Iterator[str]:
    """A log of any length, in pieces. A stray byte in it is no reason to refuse the rest."""
    content = file.read(PIECE)
    decoder = codecs.getincrementaldecoder(_detect_encoding(content, _UNICODE))("replace")
    is_blank = True
    while content:
        text = _without_zeros(decoder.decode(content))
        if is_blank and _is_binary(text):
            raise BadInputError(f"{where} is not a text file.", "If it is compressed, unpack it.")
        is_blank = is_blank and not text.strip()
        yield text
        content = file.read(PIECE)
    if is_blank:
        raise BadInputError(f"{where} holds no text.", "Errors go to standard error: add 2>&1.")


def decode_versioned_json(text: str | bytes, where: str, kind: str, newest: int) -> object:
    """A stored document, unless a later envbuild wrote it. Raises what msgspec does."""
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

    found = chardet.detect(
        content,
        include_encodings=candidates,
        no_match_encoding=candidates[-1],
        max_bytes=len(content) + 1,
        compat_names=False,
    )
    return found["encoding"] or "utf-8"


def _without_zeros(text: str) -> str:
    """A rotated log starts with zeros, and PowerShell's ``>>`` adds one after each letter."""
    return text.replace("\0", "")


def _is_binary(text: str) -> bool:
    return len(_UNPRINTED.findall(text)) * 30 > len(text)


versioned_json = decode_versioned_json  # ALIAS
